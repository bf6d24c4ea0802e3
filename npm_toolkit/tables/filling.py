"""Fill a row's missing cells with their conditional means under a released covariance."""

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.limits import CHUNK

# However little the noise, no direction is believed to have less than this fraction of the mean variance.
LEAST_VARIANCE = 0.02


def precision_of(correlation: np.ndarray, floor: float) -> np.ndarray:
    """Invert a correlation matrix with a `floor` under its eigenvalues, which keeps noise from growing."""
    values, axes = np.linalg.eigh(correlation)
    return axes / values.clip(min=max(LEAST_VARIANCE, floor)) @ axes.T


def conditional(scores: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """Return the standard `scores` with each NaN replaced by its conditional mean, and each cell's variance.

    For a Gaussian with the precision matrix P, the missing cells m of a row z have the covariance (Pₘₘ)⁻¹.
    With z taken as 0 there, their mean is −(Pₘₘ)⁻¹(Pz)ₘ.
    """
    missing = scores.isnan()
    filled = scores.nan_to_num(0.0)
    variances = torch.zeros_like(filled)
    pulls = filled @ precision
    counts = missing.sum(dim=1)
    for count in counts[counts > 0].unique().tolist():
        for rows in (counts == count).nonzero().split(max(CHUNK // count**2, 1)):
            columns = missing[rows[:, 0]].nonzero()[:, 1].view(-1, count)
            covariances = torch.linalg.inv(precision[columns[:, :, None], columns[:, None]])
            filled[rows, columns] = -(covariances @ pulls[rows, columns][..., None])[..., 0]
            variances[rows, columns] = covariances.diagonal(dim1=1, dim2=2)
    return filled, variances
