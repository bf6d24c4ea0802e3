"""Choose a job's device, check its memory, and add there in a reproducible order."""

from typing import Any

import torch
from torch import Tensor

from npm_toolkit.data.limits import SMALL_BYTES, check_fits, host_memory

Device = str | torch.device | None

# A GPU needs few, large calls. A dense matrix gets GPU_PIECES parts, each of GPU_PIECES blocks.
GPU_PIECES = 8


def resolve_device(device: Device, data: Any = None) -> torch.device:
    """Return the device asked for; by default that of `data` if it is a tensor, or else the CPU."""
    if device is None:
        device = data.device if isinstance(data, Tensor) else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}.')
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f'device "{device}" is not there: torch sees {torch.cuda.device_count()} CUDA devices. '
            'Use "cpu", or install a CUDA build of torch on a machine with a GPU.'
        )
    return resolved


def free_bytes(device: torch.device) -> int:
    """Return the memory that a job can still take on `device`."""
    if device.type != "cuda":
        return host_memory()[0]
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def total_bytes(device: torch.device) -> int:
    """Return all the memory of `device`. Unlike what is free, it does not depend on the data."""
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else host_memory()[1]


def batch_bytes(device: torch.device, on_cpu: int) -> int:
    """Return the size of one batch: `on_cpu`, chosen to suit a cache, or one that fills a GPU.

    It does not depend on the free memory, because a batch's size decides the order of a sum.
    """
    return SMALL_BYTES if device.type == "cuda" else on_cpu


def may_stay(n_bytes: int, device: torch.device) -> bool:
    """Say whether `device` is a GPU that can keep this much more between passes, and still be half free."""
    return device.type == "cuda" and 2 * (free_bytes(device) - n_bytes) > total_bytes(device)


def add_at(total: Tensor, places: Tensor, values: Tensor, dim: int = 0) -> Tensor:
    """Add `values` to `total` at these `places` along `dim`, in a reproducible order. Return `total`."""
    if total.device.type != "cuda":
        return total.index_add_(dim, places, values)
    # On CUDA, `index_add_` and `bincount` add in the order that threads arrive. `index_put_` sorts first.
    total.movedim(dim, 0).index_put_((places,), values.movedim(dim, 0), accumulate=True)
    return total


def require_memory(n_bytes: float, what: str, advice: str, device: torch.device) -> None:
    """Refuse a job that needs more memory than `device` has free."""
    check_fits(n_bytes, what, advice, free_bytes(device), str(device))
