"""Bring points into memory, and into the coordinates in which they are coded."""

from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from npm_toolkit.data.devices import require_memory
from npm_toolkit.data.limits import RANK_TOLERANCE
from npm_toolkit.data.matrix.inputs import as_matrix, as_rows
from npm_toolkit.data.matrix.passes import Rows
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.eigen import SPARE_VECTORS, leading_pairs
from npm_toolkit.linalg.subspaces import unit_rows

Points: TypeAlias = np.ndarray | sp.csr_array

# Leading directions need not be exact: this many power steps find nearly all their variance.
_STEPS = 2


def as_points(matrix: Any) -> Points:
    """Check any matrix and return it in memory, in float64. The result may be the caller's own array."""
    rows = as_rows(matrix, "cpu")
    if sp.issparse(matrix) or (isinstance(matrix, Tensor) and matrix.layout != torch.strided):
        return sp.csr_array(as_matrix(matrix), dtype=np.float64)
    if isinstance(matrix, np.ndarray) and matrix.dtype == np.float64:
        return np.asarray(matrix)
    return dense_rows(rows).numpy()


def to_dense(points: Points) -> np.ndarray:
    """Return a writable array in row order, copying only where needed."""
    return np.require(points.toarray() if isinstance(points, sp.sparray) else points, requirements=["C", "W"])


def dense_rows(rows: Rows) -> Tensor:
    """Return a dense copy of the rows, if it fits in memory."""
    what = f"Clustering {rows.n_rows:,} points in {rows.n_columns:,} columns"
    advice = "Cluster a sample of the rows, or compress them with a projection."
    require_memory(32 * rows.n_rows * rows.n_columns, what, advice, rows.device)
    return rows.stack(lambda block: block.dense().clone())


def row_norms(points: Points) -> np.ndarray:
    """Return the length of each row."""
    squares = (points * points).sum(axis=1) if sp.issparse(points) else np.einsum("ij,ij->i", points, points)
    return np.sqrt(squares)


def unit_points(points: Points) -> Points:
    """Scale each row to length 1. A zero row stays zero."""
    norms = row_norms(points)
    return sp.diags_array(1 / np.where(norms > 0, norms, 1), format="csr") @ points


def lifted(points: Tensor) -> Tensor:
    """Append a constant, which turns affine subspaces into linear ones with one more dimension."""
    centred = points - points.mean(dim=0)
    # At the size of the points' spread, a subspace's offset and its directions count alike.
    spread = float(centred.norm()) / len(points) ** 0.5
    return torch.cat([centred, centred.new_full((len(points), 1), spread or 1.0)], dim=1)


def distinct_directions(points: Tensor, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Merge unit rows that are equal up to sign, which would otherwise code only each other.

    Returns one row number for each direction, in random order, and each row's place in that list.
    A zero row has no direction, and its place is -1.
    """
    order = rng.permutation(np.flatnonzero(points.any(dim=1).cpu().numpy()))
    # Rows are one point if they agree along three random directions, but for rounding error.
    keys = (points @ gaussian(rng, (points.shape[1], 3), points.device)).abs() / RANK_TOLERANCE**0.5
    _, first, group = np.unique(
        keys.round().cpu().numpy()[order], axis=0, return_index=True, return_inverse=True
    )
    places = np.full(len(points), -1)
    places[order] = first.argsort().argsort()[group.ravel()]
    return order[np.sort(first)], places


def principal_axes(points: Tensor, count: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the non-zero squared singular values, largest first, and their right vectors as columns."""
    wide = points.shape[0] < points.shape[1]
    values, vectors = torch.linalg.eigh(points @ points.T if wide else points.T @ points)
    values = values.flip(0)[:count]
    vectors = vectors.flip(1)[:, :count]
    rank = int((values > RANK_TOLERANCE * values[:1]).sum())
    values = values[:rank]
    vectors = vectors[:, :rank]
    return values, points.T @ vectors / values.sqrt() if wide else vectors


def leading_axes(rows: Rows, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Approximate `principal_axes` of rows that may be sparse or wide, by the power method."""
    width = min(count + SPARE_VECTORS, rows.n_rows, rows.n_columns)
    start = rows.times(gaussian(rng, (rows.n_columns, width), rows.device))
    _, left, _ = leading_pairs(lambda block: rows.times(rows.transposed_times(block)), start, _STEPS)
    return principal_axes(rows.transposed_times(left).T, count)


def half_whitened(points: Tensor) -> Tensor:
    """Replace the singular values by their square roots, and return unit rows.

    A linear map keeps subspaces apart, and this one shrinks the strong directions that they all share, such
    as lighting in photographs. Whitening in full would raise the noise to the level of the signal.
    """
    values, axes = principal_axes(points)
    return unit_rows(points @ (axes / values**0.25))
