"""A released histogram of the rows' lengths: where to clip, and how much clipping removes."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from npm_toolkit.notices import ClippingWarning
from npm_toolkit.privacy.rows import ProtectedRows

# Edges rise in steps of 2^¼, over a range of a million, and past the largest radius to show what it clips.
_PER_OCTAVE, _OCTAVES, _BEYOND = 4, 23, 8
_STEP = 2 ** (1 / _PER_OCTAVE)
# A bin this many deviations high is not noise: one in 30,000 empty bins would be.
_SIGNIFICANT = 4.0
# Just above a bin that holds rows, a tail is likely. The bar starts here, and rises by one each octave.
_SIGNIFICANT_IN_TAIL = 1.75
# Under Laplace noise the same odds take this many times the deviations.
_PURE_FACTOR = 1.75
_REPORT_SHARE = 0.003
# From here on, clipping is likely to have changed the components and not only their sizes.
_LARGE_SHARE = 0.15
# Where each column's variance is restored afterwards, only the correlations can suffer.
_LARGE_IF_RESTORED = 0.35


@dataclass(frozen=True)
class Lengths:
    """The upper `edges` of the bins, and their `counts`, with 0 for those that look like noise."""

    edges: Tensor
    counts: Tensor
    largest: float = math.inf

    @classmethod
    def up_to(cls, rows: ProtectedRows, largest: float, share: float) -> "Lengths":
        """Release the histogram of lengths for a radius up to `largest`. It reaches a little further."""
        # A random offset keeps rows of one length off an edge, where rounding would choose their bin.
        found = cls.released(rows, _BEYOND * largest * _STEP ** rows.rng.random(), share)
        return cls(found.edges, found.counts, largest)

    @classmethod
    def released(cls, rows: ProtectedRows, top: float, share: float) -> "Lengths":
        edges = top * _STEP ** torch.arange(
            -_OCTAVES * _PER_OCTAVE, 1, dtype=torch.float64, device=rows.device
        )
        counts, scale = rows.length_histogram(edges, share)
        kept, gap = [], math.inf
        for height in (counts / (scale * (_PURE_FACTOR if rows.pure else 1))).tolist():
            kept.append(height > min(_SIGNIFICANT_IN_TAIL + gap, _SIGNIFICANT))
            gap = 0 if height > _SIGNIFICANT else gap + 1 / _PER_OCTAVE
        return cls(edges, counts * counts.new_tensor(kept))

    @property
    def middles(self) -> Tensor:
        return self.edges / math.sqrt(_STEP)

    def radius(self, rows: ProtectedRows, share: float = 1.0, power: int = 2, harm: float = 1.0) -> float:
        """Return where to clip for a release of lengths to this `power`, or the rows' bound if all is noise.

        It minimizes the squares of what clipping removes, times `harm`, and of what noise adds. It never
        clips most rows.
        """
        if not self.counts.any():
            return rows.unit.max_norm
        # Relative sizes, so that fourth powers cannot overflow.
        unit = self.edges[self.counts > 0][-1]
        sizes, bounds = (self.middles / unit) ** power, (self.edges / unit) ** power
        removed = harm * (sizes - bounds[:, None]).clamp(min=0) @ self.counts
        noise = rows.noise_scale(math.sqrt(rows.n_columns), share) * bounds
        covers_most = 2 * self.counts.cumsum(dim=0) >= self.counts.sum()
        return min(
            float(self.edges[torch.where(covers_most, removed.hypot(noise), math.inf).argmin()]), self.largest
        )

    def clipped_share(self, radius: float) -> float:
        """Return the share of the summed squared lengths that lies beyond `radius`."""
        squares = (self.middles / radius).square()
        return (
            float(self.counts @ (squares - 1).clamp(min=0) / (self.counts @ squares))
            if self.counts.any()
            else 0.0
        )


def private_clipped_share(rows: ProtectedRows) -> float:
    """Pay a little to learn how much clipping to the caller's own bound removes."""
    bound = rows.unit.max_norm
    # An edge lies a random hair above the bound, so that rows of just that length count as whole.
    top = bound * (1 + 1e-3 * (1 + rows.rng.random())) * 2 ** (_OCTAVES // 2)
    return Lengths.released(rows, top, _REPORT_SHARE).clipped_share(bound)


def warn_if_clipped(share: float, remedy: str, restored: bool = False) -> None:
    if share > (_LARGE_IF_RESTORED if restored else _LARGE_SHARE):
        message = f"Clipping removed about {share:.0%} of the variance, so long rows count for less. {remedy}"
        warnings.warn(message, ClippingWarning, stacklevel=3)
