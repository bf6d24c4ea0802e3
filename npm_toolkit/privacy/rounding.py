"""Bound the rounding in the float64 sums of entries and of ratings, and refuse input past that bound.

A float64 sum in which no term passes through more than h additions is off by at most about h·2⁻⁵³ times the
summed sizes of its terms, in whatever order they are added. Both neighbours' sums are rounded, so the
computed values differ by up to twice that beyond the sensitivity. Each limit here keeps that within `MARGIN`.
See Casacuberta, Shoemate, Vadhan and Wagaman, "Widespread Underestimation of Sensitivity in Differentially
Private Libraries and How to Fix It", CCS 2022.
"""

import math

from npm_toolkit.data.executor import CHAIN, LEVELS
from npm_toolkit.data.matrix.passes import Extent

# Every noise scale is this many times what the real-number sensitivity needs.
MARGIN = 1 + 2**-9
# The limit on h × summed sizes, in sensitivities. The error 2 · 2⁴¹ · 2⁻⁵³ is then a quarter of the margin.
_ROOM = 2**41
# Blocks' results are added within a part and then over the parts, each in LEVELS levels of CHAIN terms.
_ADDITIONS_ABOVE_A_BLOCK = 2 * LEVELS * CHAIN
# With blocks at least this tall, those additions count for at most half as much as a block's own.
_LEAST_HEIGHT = 2 * _ADDITIONS_ABOVE_A_BLOCK

# UᵀAV sums every cell, so it needs 2⁷ times the room. It pays with a wider margin, as its share is small.
WHOLE_SUM_MARGIN = 1 + 2**-3
_WHOLE_SUM_ROOM = 2**48


def block_height(n_terms: int, what: str) -> int:
    """Return the most terms that one block may add, where each is up to one sensitivity in size."""
    most = _ROOM // _LEAST_HEIGHT
    if n_terms > most:
        raise ValueError(
            f"There are {n_terms:,} {what}, and rounding is proved harmless for up to {most:,}. "
            "Use a random sample: that many need little noise."
        )
    return _ROOM // max(n_terms, 1)


def unclipped_height(
    extent: Extent, norm: float, shape: tuple[int, int], max_change: float, pure: bool
) -> int:
    """Return a height of blocks at which rounding cannot show a change of `max_change`, or refuse.

    In sensitivities, a product's terms have a summed size of at most ‖A‖_F / `max_change` × spread. The
    spread is √(longer side) in L2, and √(number of cells) in L1 and for UᵀAV.
    """
    whole = math.sqrt(max(extent.cells, *shape))
    spread = whole if pure else math.sqrt(max(shape))
    # A product has no clipping to round, so it may take twice the room.
    per_addition = norm / max_change * max(spread / (2 * _ROOM), whole / _WHOLE_SUM_ROOM)
    above_a_block = 2 * CHAIN * (1 + int(math.log(max(shape[0], 1), CHAIN)))
    # Short blocks are slow, so they are the last resort.
    for height in (extent.tallest, min(extent.tallest, CHAIN**2), min(extent.tallest, CHAIN)):
        excess = (extent.longest + min(height + above_a_block, shape[0]) + 2) * per_addition
        if excess <= 1:
            return max(height, 1)
    raise ValueError(
        f"The entries are too large beside max_change={max_change:g}: rounding in their sums could show "
        f"a change that small. The matrix is {excess:.2g} times over the limit. Raise max_change, or "
        "take a public offset from the entries, or clip them to a public range."
    )
