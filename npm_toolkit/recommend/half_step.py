"""The least-squares half-step that every fit repeats: solve one side of the matrix, given the other.

A cell is modelled as ``row bias + column bias + row factors · column factors + noise``.

The many small systems are solved and inverted at once by the sweep operator.
A symmetric matrix is packed as its upper triangle, row after row. Sweeping every pivot (Gauss-Jordan
elimination that keeps the symmetry; Goodnight, 1979) leaves the solution and minus the inverse. An unknown
whose pivot has vanished is set to zero, so one singular system neither stops the rest nor gives NaN.
"""

from functools import cached_property, partial, reduce

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from npm_toolkit.data.compiling import kernel
from npm_toolkit.data.executor import map_on_threads
from npm_toolkit.data.limits import LANES, SMALL_BYTES
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.recommend.rating_state import Posterior

# Sums run over bands of this many columns, so that the table's rows for one band fit the CPU's cache.
BAND_COLUMNS = 8192
# A band is worth a separate pass only if it has this many observed cells in the average row.
BAND_CELLS_PER_ROW = 64
# Second moments are summed this many at a time: the table stays in cache and the sums stay in registers.
PANEL_WIDTH = 32
SYSTEMS_PER_TASK = 16 * LANES
# A pivot within this many roundings of zero, relative to its diagonal entry, has vanished.
VANISHED_ROUNDINGS = 4


class BandedObserved(Observed):
    """Observed cells with faster sums in float32, for the fits without privacy."""

    def sum(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        # embedding_bag is three times as fast as a CSR product in float32, and far slower in float64.
        if table.dtype == torch.float64 or table.shape[1] == 0 or len(self.columns) == 0:
            return super().sum(table, weights)
        bands = (weights is None and self._bands) or [self]
        rows = table.contiguous()
        add_up = partial(embedding_bag, mode="sum", per_sample_weights=weights, include_last_offset=True)
        return reduce(Tensor.add_, (add_up(band.columns, rows, band.offsets) for band in bands))

    @cached_property
    def _bands(self) -> "list[BandedObserved]":
        """The cells split by ranges of columns, so that each reads a part of a table that stays in cache."""
        count = min(self.n_columns // BAND_COLUMNS, len(self.columns) // (BAND_CELLS_PER_ROW * self.n_rows))
        if count < 2 or self.values.device.type != "cpu":
            return []
        bands = self.columns // (self.n_columns // count + 1)
        return [self.take(bands == band) for band in range(count)]


def certain(factors: Tensor) -> Posterior:
    """Return a posterior with no biases and no uncertainty. Its zero covariances take no memory."""
    means = pad(factors, (1, 0))
    count, size = means.shape
    return Posterior(means, means.new_zeros(()).expand(count, size * (size + 1) // 2))


def right_sides(observed: Observed, other: Posterior) -> Tensor:
    """Return Σ E[(value − bias) · (1, factors)] over each row's cells. `other` describes the columns."""
    design = pad(other.factors, (1, 0), value=1.0)
    bias_moments = other.biases[:, None] * design
    bias_moments[:, 1:] += other.covariances[:, 1 : design.shape[1]]
    return observed.sum(design, observed.values) - observed.sum(bias_moments)


def half_step(
    observed: Observed, other: Posterior, ridge: Tensor, centres: Tensor | None = None, noise: float = 1.0
) -> Posterior:
    """Return each row's [bias, factors] that minimize its expected squared error plus a penalty.

    The penalty on x is ``(x - centre)ᵀ ridge (x - centre)``. Read as a Gaussian prior on ratings whose
    variance is `noise`, this gives each row's posterior mean and covariance.
    A row's answer depends on its own cells alone.
    """
    design = pad(other.factors, (1, 0), value=1.0)
    size = other.means.shape[1]
    right = right_sides(observed, other)
    if centres is not None:
        right += centres @ ridge

    first, second = torch.triu_indices(size, size, device=design.device)
    packed_ridge = pack(ridge)
    systems = design.new_empty(observed.n_rows, len(first))
    for start in range(0, len(first), PANEL_WIDTH):
        panel = slice(start, start + PANEL_WIDTH)
        moments = design.index_select(1, first[panel]).mul_(design.index_select(1, second[panel]))
        # The first packed row multiplies the design's constant, which has no variance.
        varying = slice(max(0, size - start), None)
        moments[:, varying] += other.covariances[:, panel][:, varying]
        torch.add(observed.sum(moments), packed_ridge[panel], out=systems[:, panel])
    solve_in_place(systems, right)
    return Posterior(right, systems.mul_(noise))


def pack(matrices: Tensor) -> Tensor:
    rows, columns = torch.triu_indices(*matrices.shape[-2:], device=matrices.device)
    return matrices[..., rows, columns]


def unpack(packed: Tensor) -> Tensor:
    size = int((2 * packed.shape[-1]) ** 0.5)
    rows, columns = torch.triu_indices(size, size, device=packed.device)
    matrices = packed.new_empty(*packed.shape[:-1], size, size)
    matrices[..., rows, columns] = packed
    matrices[..., columns, rows] = packed
    return matrices


def solve_in_place(matrices: Tensor, right: Tensor) -> None:
    """Replace each row of `right` by its system's solution, and each packed matrix by its inverse."""
    tolerance = VANISHED_ROUNDINGS * torch.finfo(right.dtype).eps
    if right.device.type != "cpu":
        sweep_on_device(matrices, right, tolerance)
        return
    # A right side is swept as one more row of its matrix, and is stored after the packed entries.
    n_packed = matrices.shape[1]
    places = torch.arange(n_packed + right.shape[1], device="cpu")
    at = np.vstack([unpack(places[:n_packed]), places[n_packed:]]).astype(np.uint64)

    def sweep(first: int) -> None:
        task = slice(first, first + SYSTEMS_PER_TASK)
        _sweep_lanes(matrices[task].numpy(), right[task].numpy(), at, tolerance)

    list(map_on_threads(sweep, range(0, len(right), SYSTEMS_PER_TASK), right.device))


def sweep_on_device(matrices: Tensor, right: Tensor, tolerance: float) -> None:
    """Sweep with tensor operations, in batches that fit the device."""
    size = right.shape[1]
    batch = max(1, SMALL_BYTES // (2 * size * size * right.element_size()))
    for packed, solution in zip(matrices.split(batch), right.split(batch), strict=True):
        work = torch.cat([unpack(packed), solution[:, None]], dim=1)
        floors = tolerance * work.diagonal(dim1=1, dim2=2)
        for k in range(size):
            row = work[:, k].clone()
            inverse = torch.where(row[:, k] > floors[:, k], 1 / row[:, k], 0)
            scaled = work[:, :, k] * inverse[:, None]
            work.addcmul_(scaled[:, :, None], row[:, None, :], value=-1)
            work[:, :, k] = scaled
            work[:, k] = scaled[:, :size]
            work[:, k, k] = -inverse
        packed.copy_(-pack(work[:, :size]))
        solution.copy_(work[:, size])


@kernel("the least-squares solver", fastmath={"contract"}, error_model="numpy")
def _sweep_lanes(matrices: np.ndarray, right: np.ndarray, at: np.ndarray, tolerance: float) -> None:
    """Sweep `LANES` systems at a time. Their entries (i, j) are in the row ``at[i, j]`` of `work`."""
    count, size = right.shape
    n_packed = matrices.shape[1]
    work = np.zeros((n_packed + size, LANES), right.dtype)
    column = np.zeros((size + 1, LANES), right.dtype)
    scaled = np.zeros_like(column)
    floors = np.zeros_like(column)
    inverse = np.zeros(LANES, right.dtype)

    for first in range(0, count, LANES):
        lanes = min(LANES, count - first)
        _transpose(matrices[first : first + lanes], work, lanes, n_packed, 1)
        _transpose(right[first : first + lanes], work[n_packed:], lanes, size, 1)
        for k in range(size):
            for lane in range(lanes):
                floors[k, lane] = tolerance * work[at[k, k], lane]
        for k in range(size):
            for lane in range(lanes):
                pivot = work[at[k, k], lane]
                inverse[lane] = 1 / pivot if pivot > floors[k, lane] else 0
            for i in range(size + 1):
                entry_ik = at[i, k]
                for lane in range(lanes):
                    column[i, lane] = work[entry_ik, lane]
                    scaled[i, lane] = column[i, lane] * inverse[lane]
            for i in range(size):
                for j in range(i, size + 1):
                    entry_ij = at[j, i]
                    for lane in range(lanes):
                        work[entry_ij, lane] -= scaled[i, lane] * column[j, lane]
            for i in range(size + 1):
                entry_ik = at[i, k]
                for lane in range(lanes):
                    work[entry_ik, lane] = scaled[i, lane]
            for lane in range(lanes):
                work[at[k, k], lane] = -inverse[lane]
        _transpose(work, matrices[first : first + lanes], n_packed, lanes, -1)
        _transpose(work[n_packed:], right[first : first + lanes], size, lanes, 1)


@numba.njit(inline="always")
def _transpose(source: np.ndarray, target: np.ndarray, n_rows: int, n_columns: int, sign: int) -> None:
    for row in range(n_rows):
        for column in range(n_columns):
            target[column, row] = source[row, column] if sign > 0 else -source[row, column]
