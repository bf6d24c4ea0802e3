"""Maps from d columns to p that nearly keep inner products."""

from typing import Any, Literal, Protocol, TypeAlias, get_args

import numpy as np
import scipy.sparse as sp
import torch
from scipy.fft import dct
from torch import Tensor

from npm_toolkit.cluster.points import Points, as_points, to_dense
from npm_toolkit.data.checks import check_choice, check_count
from npm_toolkit.data.matrix.blocks import CACHED_BYTES
from npm_toolkit.types import Array


class Decomposition(Protocol):
    @property
    def components(self) -> Any: ...


class FittedTransformer(Protocol):
    @property
    def components_(self) -> Any: ...


RandomProjection = Literal["gaussian", "sign", "sample", "fjlt", "sketch"]
Subspace: TypeAlias = Array | Tensor | Decomposition | FittedTransformer

# One non-zero per column lets two heavy coordinates collide and cancel. A few make that unlikely.
_SKETCH_NONZEROS = 4


def sign_matrix(n_columns: int, n_components: int, rng: np.random.Generator, device: torch.device) -> Tensor:
    """Return a d × p float64 matrix of independent ±1 entries."""
    return torch.from_numpy(_signs(rng, n_columns, n_components)).to(device)


def project(
    points: Points, projection: Any, n_components: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Compress the points with a named random projection, or onto a given subspace.

    A subspace is a p × d matrix, or a result that holds one as ``components`` or ``components_``.
    """
    n_rows, n_columns = points.shape
    if not isinstance(projection, str):
        return points @ _given(projection, n_components, n_columns).T
    check_choice("projection", projection, get_args(RandomProjection))
    if n_components is None:
        raise ValueError(f"projection={projection!r} needs n_components, the number of columns to keep.")
    n_components = check_count("n_components", n_components, high=n_columns, limit="the number of columns")
    matrix = _random_matrix(projection, n_columns, n_components, rng)
    if projection != "fjlt":
        return to_dense(points @ matrix)
    # Random signs and a cosine transform spread every point evenly, after which sampling is safe.
    signs = _signs(rng, n_columns)
    # The transform makes sparse rows dense, so it takes a run of them at a time.
    height = max(1, CACHED_BYTES // (8 * n_columns))
    runs = (to_dense(points[start : start + height]) for start in range(0, max(n_rows, 1), height))
    return np.vstack([dct(run * signs, norm="ortho", overwrite_x=True) @ matrix for run in runs])


def components_of(subspace: Any) -> Any:
    """Return the matrix that a result or a fitted estimator holds. Anything else is returned as it is."""
    return getattr(subspace, "components", getattr(subspace, "components_", subspace))


def _given(subspace: Any, n_components: int | None, n_columns: int) -> np.ndarray:
    matrix = to_dense(as_points(components_of(subspace)))
    if matrix.shape[1] != n_columns or not len(matrix):
        raise ValueError(
            f"projection has shape {matrix.shape}, and the points have {n_columns} columns. "
            f"Pass one direction per row: shape (p, {n_columns})."
        )
    if n_components is not None:
        check_count("n_components", n_components, high=len(matrix), limit="the rows of projection")
    return matrix[:n_components]


def _random_matrix(name: str, d: int, p: int, rng: np.random.Generator) -> Points:
    if name in ("gaussian", "sign"):
        return (rng.standard_normal((d, p)) if name == "gaussian" else _signs(rng, d, p)) / np.sqrt(p)
    if name in ("sample", "fjlt"):
        return sp.eye_array(d, format="csc")[:, np.sort(rng.choice(d, p, replace=False))] * np.sqrt(d / p)
    # A sketch adds each column, with a random sign, to one output in each of a few bands.
    bands = min(_SKETCH_NONZEROS, p)
    edges = np.arange(bands + 1) * p // bands
    outputs = rng.integers(edges[:-1], edges[1:], size=(d, bands))
    cells = _signs(rng, d * bands) / np.sqrt(bands), outputs.ravel(), np.arange(d + 1) * bands
    return sp.csr_array(cells, shape=(d, p))


def _signs(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.choice([-1.0, 1.0], size=shape)
