"""Exact errors of a completion. These figures are not private."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd
import torch

from npm_toolkit.data.checks import check_count
from npm_toolkit.data.devices import Device, resolve_device
from npm_toolkit.data.matrix.inputs import as_rows
from npm_toolkit.data.randomness import Seed, public_rng
from npm_toolkit.linalg.subspaces import Angles, coherence, orthonormalize, principal_angles, root_mean_square
from npm_toolkit.reading.rating_input import as_ratings
from npm_toolkit.recommend.altmin import MAX_SWEEPS, altmin_scale, altmin_sweeps
from npm_toolkit.recommend.plain_completion import check_altmin
from npm_toolkit.recommend.rating_model import RatingModel
from npm_toolkit.types import Columns, Matrix, RatingData


@dataclass(frozen=True)
class Errors:
    """A model's errors on held-out ratings, beside those of predicting each user's own mean.

    Attributes
    ----------
    rmse, mae : float
        The root mean squared error and the mean absolute error.
    baseline_rmse, baseline_mae : float
        The same, for each user's own mean.
    coverage : float
        The fraction of the ratings inside their 90% intervals.
    ratings : int
        How many were scored.
    unknown_users, unknown_items : int
        How many of those have a user, or an item, that the model does not know.
    """

    rmse: float
    mae: float
    baseline_rmse: float
    baseline_mae: float
    coverage: float
    ratings: int
    unknown_users: int
    unknown_items: int


def prediction_errors(model: RatingModel, held_out: RatingData, *, columns: Columns = None) -> Errors:
    """Score a model on held-out ratings.

    Parameters
    ----------
    model : RatingModel
        Fold the users into a private model first.
    held_out : tuple, DataFrame, sparse matrix, ndarray or Tensor
        Ratings in any form that `complete` takes.
    columns : (user, item, rating), optional
        A data frame's columns for these roles.

    Returns
    -------
    Errors

    Examples
    --------
    >>> import npm_toolkit as nt
    >>> model = nt.complete(([1, 1], [1, 2], [4, 4]))
    >>> prediction_errors(model, ([1], [3], [5])).rmse
    1.0
    """
    ratings = as_ratings(held_out, columns)
    if not len(ratings):
        raise ValueError("held_out holds no rating. Pass at least one.")
    users = ratings.user_ids.text[ratings.users]
    items = ratings.item_ids.text[ratings.items]
    table = model.predict_interval(users, items)
    errors = table["prediction"].to_numpy() - ratings.values
    baseline_errors = model.mean_rating(users) - ratings.values
    return Errors(
        root_mean_square(errors),
        float(np.abs(errors).mean()),
        root_mean_square(baseline_errors),
        float(np.abs(baseline_errors).mean()),
        float(((table["low"] <= ratings.values) & (ratings.values <= table["high"])).mean()),
        len(ratings),
        int(table["unknown_user"].sum()),
        int(table["unknown_item"].sum()),
    )


@dataclass(frozen=True)
class AltMinStep:
    """One sweep of AltMin, read as the noisy power step Y = AX + G.

    Attributes
    ----------
    coherence : float
        Of X, the orthonormal basis of the item factors that the sweep starts from.
    sampling_error : float
        ‖G‖₂, where Y holds the users' least-squares solutions in that basis. It includes the ridge's bias.
    angles : Angles
        Between X and the true right singular subspace.
    relative_error : float
        Of the whole matrix after the sweep, in Frobenius norm.
    """

    coherence: float
    sampling_error: float
    angles: Angles
    relative_error: float


def altmin_steps(
    ratings: RatingData,
    truth: Matrix,
    rank: int,
    *,
    columns: Columns = None,
    ridge: bool = True,
    max_coherence: float | None = None,
    max_sweeps: int = MAX_SWEEPS,
    seed: Seed = None,
    device: Device = None,
) -> tuple[AltMinStep, ...]:
    """Run ``complete(ratings, rank, "altmin")`` and measure each sweep against the true matrix.

    Parameters
    ----------
    ratings : tuple, DataFrame, sparse matrix, ndarray or Tensor
        The observed cells. Their ids are row and column numbers of `truth`.
    truth : matrix
        The whole matrix.
    rank, columns, ridge, max_coherence, max_sweeps, seed, device
        As for `complete`.

    Returns
    -------
    tuple of AltMinStep
        One for each sweep.

    References
    ----------
    M. Hardt, "Understanding alternating minimization for matrix completion", FOCS 2014.

    Examples
    --------
    >>> truth = np.outer([1.0, 2, 3], [1, 2, 3, 4])
    >>> altmin_steps(truth, truth, 1, ridge=False)[0].sampling_error < 1e-12
    True
    """
    device = resolve_device(device, truth)
    read = as_ratings(ratings, columns)
    rank = check_altmin(read, rank, max_coherence, device)
    matrix = as_rows(truth, device).stack(lambda block: block.dense())
    for axis, ids in enumerate((read.user_ids, read.item_ids)):
        positions = pd.RangeIndex(matrix.shape[axis]).astype(str).get_indexer(ids.text)
        if (positions < 0).any():
            raise ValueError(
                f"The ids in ratings must be row and column numbers of truth, {tuple(matrix.shape)}."
            )
        matrix = matrix.index_select(axis, torch.as_tensor(positions, device=device))
    unit = altmin_scale(read).unit
    right = torch.linalg.svd(matrix, full_matrices=False).Vh[:rank].T

    steps = []
    sweeps = altmin_sweeps(read, rank, ridge, max_coherence, public_rng(seed), device)
    for sweep in islice(sweeps, check_count("max_sweeps", max_sweeps)):
        basis = orthonormalize(sweep.given)
        noise = unit * sweep.users @ (sweep.given.T @ basis) - matrix @ basis
        sampling_error = float(torch.linalg.matrix_norm(noise, ord=2))
        residual = torch.addmm(matrix, sweep.users, sweep.items.T, alpha=-unit).norm()
        error = float(residual / (matrix.norm() or 1))
        steps.append(AltMinStep(coherence(basis), sampling_error, principal_angles(right, basis), error))
    return tuple(steps)
