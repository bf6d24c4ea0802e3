"""`integers.rounded` in one compiled sweep. No fast-math flag is set, so it gives the same bits.

Importing this module compiles it, which a handle does before the charge.
"""

import numpy as np
from numba import types
from numpy import ndarray
from torch import Tensor, from_numpy

from npm_toolkit.data.compiling import kernel
from npm_toolkit.data.matrix.blocks import DenseBlock
from npm_toolkit.privacy.integers import DITHERS, TINY, digit_range

_LARGEST = np.finfo(np.float64).max
# Without its sign bit, a float's bits are ordered as its magnitude is, and NaN comes after infinity.
_MAGNITUDE_BITS = 2**63 - 1
_INFINITY_BITS = int(np.float64(np.inf).view(np.int64))


def rounded(
    block: DenseBlock, plan: Tensor | None, integers: Tensor | None, dithers: ndarray | None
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
        digit_range(block.width),
        nothing if plan is None else plan.numpy(),
        np.empty(0) if dithers is None else dithers,
        nothing.astype(np.int32) if integers is None else integers.numpy(),
        lengths,
    )
    return from_numpy(lengths)


@kernel("the rounding of rows")
def _sweep(
    cells: ndarray,
    weights: ndarray,
    scaling: ndarray,
    digit_range: float,
    plan: ndarray,
    dithers: ndarray,
    integers: ndarray,
    lengths: ndarray,
) -> None:
    width = cells.shape[1]
    row = np.empty(width)
    bits = row.view(np.int64)
    digits = np.empty(width, np.int32)
    peak = np.empty(1)
    peak_bits = peak.view(np.int64)
    for i in range(len(cells)):
        weight = weights[i]
        if len(scaling):
            for j in range(width):
                value = np.float64(cells[i, j]) * weight
                value = scaling[0, j] if value < scaling[0, j] else value
                value = scaling[1, j] if value > scaling[1, j] else value
                row[j] = (value - scaling[2, j]) * scaling[3, j]
        else:
            for j in range(width):
                row[j] = np.float64(cells[i, j]) * weight
        while True:
            largest = 0
            for j in range(width):
                largest = max(largest, bits[j] & _MAGNITUDE_BITS)
            if largest < _INFINITY_BITS:
                break
            for j in range(width):
                row[j] = min(max(row[j], -_LARGEST), _LARGEST) if row[j] == row[j] else 0.0
        peak_bits[0] = largest
        unit = max(peak[0], TINY) / digit_range
        inverse = 1 / unit
        squares = np.int64(0)
        for j in range(width):
            digit = np.int32(np.rint(row[j] * inverse))
            digits[j] = digit
            squares += np.int64(digit) * np.int64(digit)
        length = np.sqrt(np.float64(squares))
        lengths[i] = unit * length
        if not len(plan):
            continue

        factor = min(unit * plan[i, 0], plan[i, 1] / length) if squares else 0.0
        first = np.uint64(squares % DITHERS)
        squares = np.int64(0)
        for j in range(width):
            cell = np.int32(np.floor(dithers[first + np.uint64(j)] + digits[j] * factor))
            integers[i, j] = cell
            squares += np.int64(cell) * np.int64(cell)
        if squares > plan[i, 2]:
            squares = np.int64(0)
            for j in range(width):
                integers[i, j] = np.int32(digits[j] * factor)
                squares += np.int64(integers[i, j]) ** 2
            if squares > plan[i, 2]:
                integers[i] = 0


_VECTOR = types.float64[::1]
_MATRIX = types.float64[:, ::1]
for _cells in types.float32[:, ::1], _MATRIX:
    for _integers in types.int16[:, ::1], types.int32[:, ::1]:
        _sweep.compile((_cells, _VECTOR, _MATRIX, types.float64, _MATRIX, _VECTOR, _integers, _VECTOR))
