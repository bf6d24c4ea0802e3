"""Release the sums and second moments of prepared rows, as plain measurements. Nothing is estimated here.

The release is "Analyze Gauss" (Dwork, Talwar, Thakurta and Zhang, STOC 2014).
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd.by_row import automatic
from npm_toolkit.tables.plan import PLAN
from npm_toolkit.tables.preparation import Preparation

# With δ = 0 and about a thousand people, a covariance errs as the exponential mechanism does at this d³/k.
_LAPLACE_CUBES = 800


@dataclass(frozen=True, eq=False)
class Measurements:
    """Σ f²z and Σ f²zzᵀ, or its diagonal, with the standard deviation of the noise in each entry.

    z is a row as `prepared` says, and f is the factor that clipped it. The diagonal of a whole matrix has √2
    times the `second_noise`.
    """

    prepared: Preparation
    first: np.ndarray
    first_noise: float
    second: np.ndarray
    second_noise: float


def pca_method(n_columns: int, k: int, pure: bool) -> str:
    """Return the method that "auto" stands for in a PCA."""
    # Laplace noise grows fast with the columns, and the exponential mechanism's with the components.
    return "covariance" if n_columns**3 <= _LAPLACE_CUBES * k else automatic(n_columns, pure)


def measure(rows: ProtectedRows, prepared: Preparation) -> Measurements:
    """Spend the rest on a covariance or, for another method, a part of it on the columns' variances."""
    diagonal = prepared.method != "covariance"
    view = prepared.view(rows)
    if prepared.sampled:
        # The pass that measures everybody's lengths also takes the sums, in case the sample's radius suits.
        checked = prepared.measured(view, prepared.lengths.quantile(0.5), 1, ahead=diagonal).with_best_radius(
            rows
        )
        suits = 0.5 <= checked.radius / prepared.radius <= 2**checked.lengths.step * 1.001
        prepared = replace(checked, radius=prepared.radius) if suits else checked
        view = view if suits else prepared.view(rows)
    root = math.sqrt(view.n_columns)
    goal = PLAN.enough * math.sqrt(prepared.lengths.mean_square()) / prepared.radius
    # A centre that is good already needs less.
    most = PLAN.means * float(np.clip(3 * prepared.centre_error, 0.2, 1))
    mean_share = rows.share_for(root if rows.pure else 1, prepared.count * goal / root, most)
    # Without standardizing, only the sum of the variances is used, which needs little.
    variances_share = PLAN.means / (1 if prepared.standardized else 10)
    first, second = view.moments(
        mean_share, variances_share if diagonal else rows.remaining - mean_share, diagonal
    )
    # Averaging the noise with its transpose halved its variance off the diagonal.
    noise = second.scale / (1 if diagonal else math.sqrt(2))
    return Measurements(prepared, first.value.cpu().numpy(), first.scale, second.value.cpu().numpy(), noise)
