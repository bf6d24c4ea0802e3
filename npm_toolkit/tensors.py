"""Hand results back in the caller's kind of array. Importing this does not import torch, which is slow."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from npm_toolkit.data.checks import is_tensor

if TYPE_CHECKING:
    from torch import Tensor


def to_numpy(values: Any) -> np.ndarray:
    """Return an array or a tensor as NumPy, sharing its memory where that is on the CPU."""
    return np.asarray(values.detach().cpu() if is_tensor(values) else values)


def like_input(result: "Tensor", given: Any) -> Any:
    """Return `result` as a tensor on the device of `given` if that is a tensor, or else as NumPy."""
    result = result.contiguous()
    if not is_tensor(given):
        return result.cpu().numpy()
    # Apple's GPUs have no float64.
    narrow = given.device.type == "mps" and result.is_floating_point()
    return (result.float() if narrow else result).to(given.device)


def array_like_input(result: np.ndarray, given: Any) -> Any:
    """Return `result` as a tensor on the device of `given` if that is a tensor, or else as it is."""
    if not is_tensor(given):
        return result
    import torch

    return like_input(torch.from_numpy(result), given)


@contextmanager
def without_autocast() -> Iterator[None]:
    """Keep a caller's `torch.autocast` from lowering float32 products to 16 bits. It spares float64."""
    import torch

    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
