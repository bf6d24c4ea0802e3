"""Public rows as a prior for released products and matrices. All of it is post-processing.

The private second moments C are modelled as a·P plus a deviation, for the public second moments P. Along
P's eigenvectors, entry (i, j) of the deviation has the variance ρ·μᵢμⱼ, where μ holds the variances along
them, as in a Wishart matrix. ρ is at least 1/m for m public rows. The release sets a and ρ (empirical Bayes),
so unrelated rows get a near 0 and a large ρ, and then change nothing.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import isotonic_regression, minimize_scalar
from torch import Tensor

from npm_toolkit.data.checks import check_apart
from npm_toolkit.data.frames import column_names, opened, without_ids
from npm_toolkit.data.matrix.inputs import open_rows
from npm_toolkit.data.matrix.passes import Rows
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.data.schema import Schema
from npm_toolkit.linalg.eigen import leading_pairs
from npm_toolkit.linalg.shrinkage import Estimate, shrink_rows
from npm_toolkit.linalg.subspaces import orthonormalize
from npm_toolkit.privacy.rows import ProtectedRows

# This many public directions are used for each component. Weaker ones are treated alike.
_DIRECTIONS = 12
_FOLDS = 10


def open_public(public: Any, X: Any, rows: ProtectedRows) -> Rows:
    """Check public rows, which are read by the columns of the protected `X`. Note them on the receipt."""
    check_apart(public, X)
    if public is X or np.shares_memory(_cells(public), _cells(X)):
        raise ValueError(
            "public is X itself or a slice of it, and X is to be protected. Public rows are not, "
            "so pass only rows that anyone may see, and leave them out of X."
        )
    try:
        sample = open_rows(public, rows.device, _matching(opened(public), column_names(X), rows.schema))
        sample.survey()
    except (ValueError, TypeError) as error:
        raise ValueError(f"In the public rows: {error}") from None
    if sample.n_columns != rows.n_columns or sample.n_rows < 2:
        raise ValueError(
            f"public needs two or more rows of {rows.n_columns:,} columns, like the private ones. "
            f"It has {sample.n_rows:,} of {sample.n_columns:,}."
        )
    rows.note(
        f"{sample.n_rows:,} public rows were used. They are not protected, and the result may show them."
    )
    return sample


def _cells(matrix: Any) -> np.ndarray:
    """Return the memory by which a slice is recognized: an array, a frame's first NumPy column, or none."""
    parts = (column.values for _, column in matrix.items()) if isinstance(matrix, pd.DataFrame) else [matrix]
    return next((part for part in parts if isinstance(part, np.ndarray)), np.empty(0))


def _matching(public: Any, names: list[Any] | None, schema: Schema) -> Schema:
    """Return the schema that reads `public` as `schema` reads private rows whose columns have these `names`.

    A matrix without names has all of those columns or just the used ones, in the order of `names`.
    """
    if names is None or schema.levels or (own := column_names(public)) == names:
        return schema
    if own is not None:
        return replace(schema, numeric=schema.numeric or without_ids(names))
    if used := set(schema.columns):
        has_all = np.shape(public)[1:] != (len(used),)
        places = {name: at for at, name in enumerate(name for name in names if has_all or name in used)}
        if np.shape(public)[1:] == (len(places),):
            return replace(schema, numeric=tuple(places[name] for name in schema.columns))
    return replace(schema, numeric=None)


@dataclass(frozen=True)
class MatrixPrior:
    """The posterior mean of a released matrix Ĉ is `mean` + `gains` ∘ (Ĉ − `mean`), along the public `axes`.

    `doubts` are the posterior standard deviations there, `belief` is the part of the estimate that comes from
    `mean`, and `trust` is the part that the release has confirmed or supplied.
    """

    axes: Tensor
    mean: Tensor
    gains: Tensor
    doubts: Tensor
    belief: float
    trust: float

    @classmethod
    def fitted(cls, released: Tensor, noise: float, prior: "Prior") -> "MatrixPrior":
        """Fit the model to a release whose entries have this `noise`."""
        axes = torch.linalg.qr(prior.axes, mode="complete").Q
        values = torch.cat(
            [prior.values, prior.values.new_full((len(axes) - len(prior.values),), prior.unseen)]
        )
        turned = axes.T @ released @ axes / noise
        # The variances along the axes are regressed on the public ones. Their noise has the variance 2.
        centred = values - values.mean()
        slope_error = math.sqrt(2) / max(float(centred.norm()), 1 / len(values))
        slope = max(float(centred @ turned.diagonal()) * slope_error**2 / 2, slope_error)
        rest = max(float((turned.diagonal() - slope * values).mean()), math.sqrt(2 / len(values)))
        mean = slope * values + rest
        shape = mean.outer(mean)
        # Each entry stands twice in a symmetric matrix.
        variances = _deviations((turned - mean.diag()).square(), shape, 1.0, 1 / prior.count, 1 / 2)
        gains = variances / (variances + 1)
        explained = (slope * centred).square().sum()
        belief = float(explained / (explained + (gains * variances).sum()))
        # A slope that is lost in the noise leaves it open whether the rows are alike at all.
        trust = 1 - belief * min(2 * slope_error / slope, 1) ** 2
        return cls(axes, noise * mean.diag(), gains, noise * (belief * gains).sqrt(), belief, trust)

    def shrunk(self, released: Tensor) -> Tensor:
        """Return the posterior mean of a released matrix, or of each in a stack."""
        return self.axes @ torch.lerp(self.mean, self.axes.T @ released @ self.axes, self.gains) @ self.axes.T

    def deviation(self, standard: Tensor) -> Tensor:
        """Turn standard symmetric noise into a draw of the truth less the posterior mean."""
        return self.axes @ (self.doubts * standard) @ self.axes.T


@dataclass(frozen=True)
class Prior:
    """The leading eigenvectors of `count` public rows, and each one's part of a new row's variance."""

    axes: Tensor
    values: Tensor
    count: int

    @classmethod
    def of(cls, sample: Rows, k: int) -> "Prior":
        """Find enough public directions for `k` components.

        A sample's eigenvalues are too far apart, so the values come from held-out rows. On such
        cross-validation, see Lamrani, Bongiorno and Potters, arXiv:2503.15186.
        """
        m, d = sample.n_rows, sample.n_columns
        total = float(sample.sum(lambda block: block.norms.square().sum())) or 1.0
        start = gaussian(np.random.default_rng(0), (d, min(_DIRECTIONS * k, m, d)), sample.device)
        axes = leading_pairs(lambda block: sample.transposed_times(sample.times(block) / total), start, 2)[1]
        scores = sample.times(axes) / math.sqrt(total)
        gram = scores.T @ scores
        values = torch.zeros_like(gram[0])
        for fold in range(min(_FOLDS, m)):
            held_out = scores[fold::_FOLDS]
            values += (
                (held_out @ torch.linalg.eigh(gram - held_out.T @ held_out)[1].flip(1)).square().sum(dim=0)
            )
        # Later directions are found in the held-out rows alone.
        rank = min(len(values), m - math.ceil(m / _FOLDS))
        values = values.new_tensor(isotonic_regression(values[:rank].cpu(), increasing=False).x.copy())
        return cls(axes[:, :rank], values.clamp(min=torch.finfo(values.dtype).eps), m)

    @property
    def unseen(self) -> float:
        """The part of the variance along each direction outside the axes."""
        return max(1 - float(self.values.sum()), 1 / self.count) / max(len(self.axes) - len(self.values), 1)

    def leading(self, others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return as many axes as `others`, which fill up too few, with their squared cosines and values."""
        k = others.shape[1]
        values = torch.cat([self.values, self.values.new_full((k,), self.unseen)])[:k]
        # Sampling error turns an axis toward the later ones, by their variance over m times its own.
        squared_cosines = 1 / (1 + (1 - values.sum()).clamp(min=0) / (self.count * values))
        return orthonormalize(torch.cat([self.axes, others], dim=1)[:, :k]), squared_cosines, values

    def shrunk(self, basis: Tensor, image: Tensor, variances: Tensor) -> Estimate:
        """Return the posterior mean of an `image` C·`basis` + noise, turned to its singular vectors."""
        d, width = basis.shape
        axes, values = self.axes, self.values[:, None]
        expected = axes @ (values * (axes.T @ basis))
        # Without its trace, an unrelated P has no correlation with C, whatever the basis.
        slope_error = float((expected.square() / variances).sum().rsqrt())
        slope = float(((expected - basis / d) * image / variances).sum()) * slope_error**2
        slope = max(slope, slope_error)
        mean = slope * expected
        sizes = mean.norm(dim=0) * slope / variances
        residual = (image - mean) / variances.sqrt()
        along = axes.T @ residual

        # The columns share one ρ outside the axes. Each stays within two standard errors of its own estimate.
        n_outside = max(d - len(values), 1)
        outside = (residual.square().sum(dim=0) - along.square().sum(dim=0)) / n_outside
        pooled = _deviations(outside, self.unseen * sizes, 1.0, 1 / self.count, n_outside)
        reach = 2 * math.sqrt(2 / n_outside) * outside
        signal = pooled.clamp(outside - 1 - reach, (outside - 1 + reach).clamp(min=pooled.min()))
        inside = _deviations(along.square(), values * sizes, 1 + signal, 1 / self.count)
        gains = inside / (inside + 1 + signal)
        shift = axes @ (gains * along) * variances.sqrt()

        # The deviation lies along the axes, as with pictures, or in a few columns, as with words.
        rest = shrink_rows(image - mean - shift, variances, signal)
        by_column = shrink_rows(image - mean, variances, signal + inside.sum(dim=0) / d)
        # An error along the leading axes only turns the result within its span.
        left = rest.noise_left + gains[width:].sum(dim=0) / d
        if by_column.noise_left.sum() < (rest.noise_left + gains.sum(dim=0) / d).sum():
            rest, shift, left = by_column, 0 * shift, by_column.noise_left
        block = mean + shift + rest.block
        _, lengths, turn = torch.linalg.svd(block, full_matrices=False)
        noise = turn.square() @ rest.noise_norms**2
        unconfirmed = mean.square().sum(dim=0) * (2 * slope_error / slope) ** 2
        error = turn.square() @ (left * rest.noise_norms**2 + unconfirmed)
        return Estimate(
            block @ turn.T, (lengths**2 + error).sqrt(), noise.sqrt(), error / noise, rest.row_sizes
        )


def _deviations(
    squares: Tensor, shape: Tensor, noise: Tensor | float, least: float, repeats: float = 1
) -> Tensor:
    """Return ρ·`shape`, for the likeliest ρ ≥ `least` if the `squares` have the means `noise` + ρ·`shape`.

    The prior of log ρ falls as 1/ρ, so that ρ stays at its least while the noise hides it.
    """

    def cost(log_ratio: float) -> float:
        variances = noise + math.exp(log_ratio) * shape
        return repeats * float((squares / variances + variances.log()).sum()) / 2 + log_ratio

    most = max(float(squares.sum() / shape.mean()), 2 * least)
    found = minimize_scalar(cost, bounds=(math.log(least), math.log(most)), options={"xatol": 0.1})
    return math.exp(found.x) * shape
