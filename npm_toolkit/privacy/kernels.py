"""`integers.rounded` in one compiled sweep. No fast-math flag is set, so it gives the same bits.

Importing this module compiles it, which a handle does before the charge.
"""

import numpy as np
from numba import types
from numpy import ndarray
from torch import Tensor, from_numpy

from npm_toolkit.data.compiling import kernel
from npm_toolkit.data.matrix.blocks import DenseBlock

_LANES = 16
_CELLS_AT_ONCE = 1024
_LARGEST = np.finfo(np.float64).max
# Without its sign bit, a float's bits are ordered as its magnitude is, and NaN comes after infinity.
_MAGNITUDE_BITS = np.iinfo(np.int64).max
_INFINITY_BITS = int(np.float64(np.inf).view(np.int64))


def rounded(
    block: DenseBlock,
    digit_range: float,
    tiny: float,
    plan: Tensor | None = None,
    integers: Tensor | None = None,
    dithers: ndarray | None = None,
) -> Tensor:
    """Return the rows' lengths. With a `plan` of each row's gain, aim and limit, also fill `integers`."""
    nothing = np.empty((0, 0))
    scaling = nothing if block.scaling is None else block.scaling.stacked
    if len(scaling) and scaling.shape != (4, block.width):  # Compiled code checks no index.
        raise ValueError("The scaling does not fit the rows.")
    lengths = np.empty(block.height)
    _sweep(
        block.stored.contiguous().numpy(),
        np.ones(block.height) if block.weights is None else block.weights.contiguous().numpy(),
        scaling,
        (digit_range, tiny),
        nothing if plan is None else plan.numpy(),
        np.empty(0) if dithers is None else dithers,
        nothing if integers is None else integers.numpy(),
        lengths,
    )
    return from_numpy(lengths)


@kernel("the rounding of rows", error_model="numpy")
def _sweep(
    cells: ndarray,
    weights: ndarray,
    scaling: ndarray,
    sizes: tuple[float, float],
    plan: ndarray,
    dithers: ndarray,
    integers: ndarray,
    lengths: ndarray,
) -> None:
    width = cells.shape[1]
    digit_range, tiny = sizes
    # Zeros fill a row up to whole vector registers, so that a short row's loops have no slow remainder.
    padded = width + -width % _LANES
    # Each stage takes several short rows in turn, so that one row's root and division overlap the next's.
    height = _CELLS_AT_ONCE // padded + 1
    rows = np.zeros((height, padded))
    bits = rows.view(np.int64)
    units = np.empty(height)
    unit_bits = units.view(np.int64)
    sums = np.empty(height, np.int64)
    factors = np.empty(height)
    n_dithers = max(len(dithers) - width, 1)
    columns = (np.arange(1, padded + 1) % n_dithers).astype(np.int32)
    for top in range(0, len(cells), height):
        count = min(height, len(cells) - top)
        for i in range(count):
            weight = weights[top + i]
            source = np.uint64(top + i)
            if len(scaling):
                for j in range(width):
                    value = np.float64(cells[source, j]) * weight
                    value = scaling[0, j] if value < scaling[0, j] else value
                    value = scaling[1, j] if value > scaling[1, j] else value
                    rows[i, j] = (value - scaling[2, j]) * scaling[3, j]
            else:
                for j in range(width):
                    rows[i, j] = np.float64(cells[source, j]) * weight
        for i in range(count):
            while True:
                largest = np.int64(0)
                for j in range(padded):
                    largest = max(largest, bits[i, j] & _MAGNITUDE_BITS)
                if largest < _INFINITY_BITS:
                    break
                for j in range(padded):
                    rows[i, j] = (
                        min(max(rows[i, j], -_LARGEST), _LARGEST) if rows[i, j] == rows[i, j] else 0.0
                    )
            unit_bits[i] = largest
        for i in range(count):
            units[i] = max(units[i], tiny) * (1 / digit_range)
            factors[i] = 1 / units[i]
        for i in range(count):
            squares = np.int64(0)
            factor = factors[i]
            for j in range(padded):
                rows[i, j] = np.rint(rows[i, j] * factor)
                squares += np.int64(np.int32(rows[i, j])) * np.int64(np.int32(rows[i, j]))
            sums[i] = squares
        for i in range(count):
            length = np.sqrt(np.float64(sums[i]))
            lengths[top + i] = units[i] * length
            if len(plan):
                at = min(top + i, len(plan) - 1)
                factors[i] = min(units[i] * plan[at, 0], plan[at, 1] / length) if sums[i] else 0.0
        for i in range(count if len(plan) else 0):
            target = np.uint64(top + i)
            limit = plan[min(top + i, len(plan) - 1), 2]
            mixed = np.int64(0)
            for j in range(padded):
                mixed += np.int64(np.int32(rows[i, j])) * np.int64(columns[j])
            first = np.uint64(mixed % n_dithers)
            factor = factors[i]
            squares = np.int64(0)
            for j in range(width):
                cell = np.int32(np.floor(dithers[first + np.uint64(j)] + rows[i, j] * factor))
                integers[target, j] = cell
                squares += np.int64(cell) * np.int64(cell)
            if squares > limit:
                shorter = np.trunc(rows[i, :width] * factor)
                integers[target] = shorter * ((shorter * shorter).sum() <= limit)


_VECTOR = types.float64[::1]
_MATRIX = types.float64[:, ::1]
for _cells in types.float32[:, ::1], _MATRIX:
    for _integers in types.int16[:, ::1], _MATRIX:
        _sweep.compile(
            (_cells, _VECTOR, _MATRIX, types.UniTuple(types.float64, 2), _MATRIX, _VECTOR, _integers, _VECTOR)
        )
