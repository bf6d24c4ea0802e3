"""Join several releases of a table's covariance into one, by post-processing."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from npm_toolkit.storage.public_receipt import combined_receipt
from npm_toolkit.tables.combined_moments import combined
from npm_toolkit.tables.covariance import PrivateCovariance
from npm_toolkit.tables.pca import PrivatePCA

# ruff: noqa: SLF001


def as_covariance(release: Any) -> PrivateCovariance:
    if not isinstance(release, PrivateCovariance | PrivatePCA):
        raise TypeError(
            "combine takes PrivateCovariance or PrivatePCA, or else ranking models alone, "
            f"not {type(release).__name__}."
        )
    check_is_fitted(release)
    if isinstance(release, PrivateCovariance):
        return release
    if release.release_ is None:
        raise ValueError('This PCA holds no covariance. Release it again with method="covariance".')
    return release.release_


def joined_tables(
    releases: Sequence[PrivateCovariance], sources: list[str], same_people: bool
) -> PrivateCovariance:
    first = releases[0]
    for number, other in enumerate(releases[1:], 2):
        for what, ours in _declarations(first).items():
            if (theirs := _declarations(other)[what]) != ours:
                raise ValueError(
                    f"Release {number} differs from the first in its {what}: {theirs!s:.200}, not "
                    f"{ours!s:.200}. All must be released with one schema."
                )
    joined = copy.copy(first)
    joined.receipt_ = combined_receipt([each.receipt_ for each in releases], same_people=same_people)
    moments = combined([each._released for each in releases], same_people)
    moments = replace(moments, mean=moments.mean.clip(*np.transpose(first._limits)))
    joined.set_params(epsilon=joined.receipt_.epsilon, delta=joined.receipt_.delta)
    joined.set_params(standardize=moments.standardized, ledger=None, random_state=None)
    joined._sources = sources
    joined.radius_ = max(each.radius_ for each in releases)
    counts = [each.n_samples_ for each in releases]
    joined.clipped_share_ = float(np.average([each.clipped_share_ for each in releases], weights=counts))
    return joined._keep_moments(moments)


def _declarations(release: PrivateCovariance) -> dict[str, Any]:
    shifts = zip(release.column_names_, release._logs[0], strict=True) if release._logs else ()
    return {
        "columns": release.column_names_,
        "categories": dict(release.schema_.levels),
        "logarithms": {name: shift for name, shift in shifts if not np.isnan(shift)},
        "bounds": release._limits,
        "rule for missing values": release.missing,
    }
