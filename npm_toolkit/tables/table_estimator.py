"""What the private estimators of a table share: how they open it, name its columns, and read new rows."""

import hashlib
import inspect
import math
import os
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from torch import Tensor

from npm_toolkit.data.checks import check_choice
from npm_toolkit.data.devices import Device
from npm_toolkit.data.executor import is_dask
from npm_toolkit.data.frames import as_frame, column_names, require_one_order
from npm_toolkit.data.limits import BLOCK_CELLS
from npm_toolkit.data.matrix.blocks import Block
from npm_toolkit.data.matrix.inputs import open_rows
from npm_toolkit.data.names import names_person
from npm_toolkit.data.randomness import Seed
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.data.schema import Schema
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.privacy.units import Row
from npm_toolkit.storage.archive import SavedEstimator
from npm_toolkit.storage.ledger import Ledger
from npm_toolkit.storage.public_receipt import receipt_of
from npm_toolkit.svd.lengths import warn_if_clipped
from npm_toolkit.svd.public import open_public
from npm_toolkit.tables.bounds import Bounds, Ranges, declared_ranges, declared_schema
from npm_toolkit.tables.estimation import estimate_moments
from npm_toolkit.tables.filling import conditional, precision_of
from npm_toolkit.tables.measurements import measure
from npm_toolkit.tables.moments import Marginals, Moments, warn_of_unmeasured
from npm_toolkit.tables.preparation import Preparation, prepare
from npm_toolkit.tables.sample import Sample
from npm_toolkit.types import GroupIds, Matrix

# Clipping that moves this fraction of the variance from long rows to short ones may change the components.
_LARGE_DISTORTION = 0.25
# A method that pays for each component seeks at most this many. More would drown them all in noise.
MOST_SOUGHT = 20
# What an estimator knows of the table and of its release, whichever analysis it shows.
_OF_THE_TABLE = (
    "schema_",
    "column_names_",
    "n_features_in_",
    "feature_names_in_",
    "unmeasured_",
    "radius_",
    "clipped_share_",
    "receipt_",
)

Other = TypeVar("Other", bound="TableEstimator")


@dataclass(eq=False, repr=False, kw_only=True)
class TableEstimator(SavedEstimator, BaseEstimator):
    """The arguments of `PrivatePCA` that describe the table and the budget.

    A default also serves an estimator that was stored before its argument existed.
    """

    epsilon: float
    delta: float
    bounds: Bounds | None = None
    max_norm: float | None = None
    categories: Mapping[Any, Iterable[Any]] | None = None
    log: Iterable[Any] | None = None
    standardize: bool = False
    missing: Literal["pairwise", "mean", "drop"] | None = None
    allow_unusable: bool = False
    ledger: Ledger | None = None
    random_state: Seed = None
    device: Device = None

    _HIDDEN: ClassVar[tuple[str, ...]] = ("_selects", "_logs", "_limits", "_moments", "_sources")
    # For each column, the shift under its logarithm or NaN, and the least value that it is clamped to.
    _logs: tuple[list[float], list[float]] | None = field(default=None, init=False)
    # The fields of the released `Moments`, as plain data. Only the covariance method has them.
    _moments: dict[str, Any] | None = field(default=None, init=False)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing is not None
        return tags

    def _opened(self, X: Matrix, y: object, groups: GroupIds) -> tuple[ProtectedRows, Ranges]:
        """Check the arguments and the table. Nothing is spent yet."""
        if isinstance(y, str) or names_person(str(getattr(y, "name", ""))):
            raise TypeError("The second argument of fit is y, which is ignored. Name people with groups=.")
        check_choice("missing", self.missing, (None, "pairwise", "mean", "drop"))
        names = column_names(X)
        if not isinstance(self.bounds, Mapping):
            require_one_order(X)
        schema = declared_schema(names, self.bounds, self.categories, self.missing is not None, groups)
        command = f"{type(self).__name__}.fit"
        parameters = PrivacyParameters(self.epsilon, self.delta, self.ledger, self.random_state, command)
        # Every query goes through a view with a radius of its own.
        rows = ProtectedRows(
            self._checked(X), Row(1), parameters, self.device, groups, schema, self.allow_unusable
        )
        ranges = declared_ranges(self.bounds, self.max_norm, self.log, schema, rows.n_columns)
        return rows.complete() if self.missing == "drop" else rows, ranges

    def _sample(
        self, public: Matrix | None, X: Matrix, rows: ProtectedRows, ranges: Ranges, k: int = 1
    ) -> Sample | None:
        """Check and describe any public rows. A release may be asked for more components than `k` later."""
        if public is None:
            return None
        return Sample.of(open_public(public, X, rows), ranges, max(k, MOST_SOUGHT), self.standardize)

    def _release_moments(
        self, X: Matrix, rows: ProtectedRows, ranges: Ranges, sample: Sample | None
    ) -> Preparation:
        """Spend the whole budget on the preparation and the covariance, and keep them."""
        prepared = prepare(rows, ranges, standardize=self.standardize, method="covariance", sample=sample)
        measured = measure(rows, prepared)
        moments = estimate_moments(measured)
        if sample:
            factor = sample.prior.axes * sample.prior.values.sqrt()
            moments = replace(moments, public=factor.cpu().numpy(), n_public=sample.prior.count)
        prepared = measured.prepared
        self._keep_table(X, rows, prepared, moments)
        self._moments = dict(vars(moments))
        # A digest of released values, by which `combine` knows a release that it is given twice.
        self._sources = [hashlib.sha256(moments.matrix.tobytes()).hexdigest()]
        return prepared

    @property
    def _released(self) -> Moments:
        assert self._moments is not None
        # A file holds an array as a list, unless it has only finite numbers.
        lists = {name: np.array(value) for name, value in self._moments.items() if isinstance(value, list)}
        return Moments.stored(self._moments | lists)

    def _shared_with(self, kind: type[Other], **settings: Any) -> Other:
        """Return an estimator of another kind, with this one's arguments and its release."""
        taken = inspect.signature(kind).parameters
        other = kind(
            **{name: value for name, value in self.get_params(False).items() if name in taken} | settings
        )
        shared = (*_OF_THE_TABLE, *TableEstimator._HIDDEN)
        for name in vars(self).keys() & shared:
            setattr(other, name, getattr(self, name))
        return other

    def _labels(self) -> pd.Index:
        return pd.Index(self.column_names_, name="column", tupleize_cols=False)

    def _places(self) -> dict[Hashable, list[int]]:
        """Return the positions in `column_names_` of each column of the table. A category has several."""
        sizes = {name: len(levels) for name, levels in self.schema_.levels.items()}
        start = len(self.column_names_) - sum(sizes.values())
        places = {name: [at] for at, name in enumerate(self.column_names_[:start])}
        for name, size in sizes.items():
            places[name] = list(range(start, start + size))
            start += size
        return places

    def _keep_table(
        self, X: Matrix, rows: ProtectedRows, prepared: Preparation, marginals: Marginals
    ) -> None:
        """Set the attributes that describe the table and its preparation."""
        names = column_names(X)
        schema = self.schema_ = rows.schema
        self._selects = (
            bool(schema.levels) or isinstance(self.bounds, Mapping) or schema.columns not in ([], names)
        )
        self.column_names_ = schema.encoded_names or names or list(range(rows.n_columns))
        used = schema.columns or self.column_names_
        self.n_features_in_ = len(used)
        if all(isinstance(name, str) for name in used):
            self.feature_names_in_ = np.array(used, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        ranges = prepared.ranges
        self._logs = None if ranges.log_shifts is None else (ranges.log_shifts.tolist(), ranges.low.tolist())
        self._limits = np.transpose([ranges.low, ranges.high]).tolist()
        self._moments = None
        self._sources = []
        self.receipt_ = receipt_of(prepared.view(rows))
        self.radius_ = prepared.radius
        self.clipped_share_ = 1 - prepared.lengths.kept_fraction(prepared.radius)
        self.unmeasured_ = [self.column_names_[at] for at in np.flatnonzero(marginals.unmeasured)]

    def _warn_of_preparation(self, prepared: Preparation) -> None:
        warn_of_unmeasured(self.unmeasured_)
        if prepared.lengths.distortion(prepared.radius) > _LARGE_DISTORTION:
            warn_if_clipped(
                self.clipped_share_, "What would help: a larger epsilon, or log= (--log) for skewed columns."
            )

    def _times(self, X: Matrix, mean: Any, scale: Any, matrix: Any, columns: Any = slice(None)) -> Tensor:
        """Return (x − `mean`) / `scale` times `matrix` for each new row x, encoded as the table was.

        The rows hold these `columns` of the release.
        """
        check_is_fitted(self)
        checked = self._checked(X)
        names = column_names(X)
        # Without a selection by name, scikit-learn's rules for the columns hold.
        schema = self.schema_ if self._selects else Schema(allows_missing=self.schema_.allows_missing)
        if not self._selects and names is not None:
            validate_data(self, pd.DataFrame(columns=names), reset=False, skip_check_array=True)
        rows = open_rows(checked, self.device, schema, once=True)
        if rows.n_columns != len(mean):
            raise ValueError(
                f"X has {rows.n_columns} features, but {type(self).__name__} is expecting "
                f"{len(mean)} features as input."
            )
        mean, scale, matrix = (
            torch.asarray(each, device=rows.device, copy=True) for each in (mean, scale, matrix)
        )
        low = torch.full_like(mean, -math.inf)
        shifts = None
        if self._logs:
            shifts, least = mean.new_tensor(self._logs)
            low = torch.where(shifts.isnan(), low, least)
        scaling = Scaling(low, torch.full_like(mean, math.inf), mean, 1 / scale, shifts)
        if self.missing not in ("pairwise", "drop") or self._moments is None:
            return rows.scaled(scaling).times(matrix)
        moments = self._released
        spreads = np.sqrt(moments.variance[columns])
        correlation, noise = (
            part[columns][:, columns] / np.outer(spreads, spreads) for part in (moments.matrix, moments.noise)
        )
        precision = mean.new_tensor(
            precision_of(correlation, float(np.median(noise)) * math.sqrt(len(noise)))
        )
        ratios = scale / mean.new_tensor(spreads)

        def filled_times(block: Block) -> Tensor:
            return conditional(scaling(block.dense()) * ratios, precision)[0] / ratios @ matrix

        return rows.unfilled().at_most(max(BLOCK_CELLS // len(mean), 1)).stack(filled_times)

    def _checked(self, X: Any) -> Any:
        """Let scikit-learn check what it would not have to load, as its callers rely on its errors."""
        X = as_frame(X)
        streamed = isinstance(X, Tensor | str | os.PathLike) or is_dask(X) or hasattr(X, "get_fragments")
        if streamed or isinstance(X, pd.DataFrame) or self.categories or np.ma.is_masked(X):
            return X
        return check_array(
            X, accept_sparse=True, ensure_all_finite=False, ensure_min_samples=0, estimator=self
        )
