"""How far released vectors can be trusted, worked out from released values."""

from torch import Tensor


def share_above(values: Tensor, floor: float) -> Tensor:
    """Return a share that is one half at the floor, and nears one far above it."""
    return values**4 / (values**4 + floor**4)
