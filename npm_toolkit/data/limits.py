"""Limits on what input may declare, and on the machine's memory. See "Limits" in docs/scale.md."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# One vector of this length takes 0.8 GB, so a longer side is more likely a slip than a matrix.
MAX_SIDE = 100_000_000
# LARGEST_CELL² and 1 / LARGEST_CELL² both fit a float64, with room for sums.
LARGEST_CELL = 1e140
# Lengths are clamped to [SHORTEST, 1 / SHORTEST], so that their squares neither underflow nor overflow.
SHORTEST = 1 / LARGEST_CELL
# An eigenvalue of a Gram matrix below this fraction of the largest is rounding error, float32's included.
RANK_TOLERANCE = 1e-12
# The relative error of a long sum of products in float32.
FLOAT32_ERROR = 1e-5
# Allocations up to this size skip the memory check, so it is also the size of the largest buffers.
SMALL_BYTES = 2**28
# The cells in a dense block: few enough to stay in cache, and enough to outweigh Python's overhead.
BLOCK_CELLS = 2**20
# The bytes of such a block in float64.
BLOCK_BYTES = 8 * BLOCK_CELLS
# Data is read, written and handed to a worker or a GPU in pieces of this many cells, or bytes of a file.
# That outweighs the cost of a task, and fits any worker.
CHUNK = 2**22
# A chain of operations on arrays of this many numbers keeps its temporary arrays in cache.
CACHED_CELLS = 2**15
# Up to this width, a Gram matrix is cheap to form and to decompose.
GRAM_COLUMNS = 2048
# Up to this width, one release of a covariance is about as fast as iterating, and usually more accurate.
COVARIANCE_COLUMNS = 1000
# A compiled loop works on this many numbers side by side, which fills the vector registers.
LANES = 64
# The memory for each row of an iterate: the power method keeps about 24 copies of it, in float64.
ITERATE_BYTES = 8 * 24
_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# For each version of Linux's control groups: its folder, its files for the limit and the use, and the line of
# memory.stat that counts cached files, whose memory can be reclaimed.
_VERSIONS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
# A run stops if fewer than this fraction of the people have usable values. If it stopped only when nobody
# had one, a run that went on would reveal that some person has a value.
LEAST_USABLE = 0.01


def check_side(length: int, what: str) -> None:
    """Refuse a matrix with too many rows or columns, whichever `what` says."""
    if length > MAX_SIDE:
        raise ValueError(
            f"The matrix has {length:,} {what}, and the limit is {MAX_SIDE:,}. "
            f"If most are empty, number the {what} in use from 0."
        )


def require_host_memory(n_bytes: float, what: str, advice: str) -> None:
    """Refuse what cannot fit this machine's memory."""
    if n_bytes > SMALL_BYTES:
        check_fits(n_bytes, what, advice, host_memory()[0], "cpu")


def host_memory() -> tuple[int, int]:
    """Return the free and the total bytes, under the tightest limit."""
    machine = psutil.virtual_memory()
    limits = [(machine.available, machine.total), *_group_limits(), *_process_limits()]
    frees, totals = zip(*limits, strict=True)
    return max(min(frees), 0), min(totals)


def check_fits(n_bytes: float, what: str, advice: str, free: int, device: str) -> None:
    if n_bytes > free:
        raise MemoryError(
            f"{what} needs about {n_bytes / 1e9:,.1f} GB, and {device} has {free / 1e9:.1f} GB free. {advice}"
        )


def _process_limits() -> Iterator[tuple[int, int]]:
    """Yield what is free under `ulimit -v` and `ulimit -d`, and the limit, where a system enforces them."""
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        memory = process.memory_info()
        for kind, used in (psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - used, limit


def _group_limits() -> Iterator[tuple[int, int]]:
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    groups = {
        kind: Path(line.split(":", 2)[2].lstrip("/"))
        for line in lines
        for kind in line.split(":")[1].split(",")
    }
    for kind, limit_file, use_file, cached in _VERSIONS:
        group = groups.get(kind, Path())
        for folder in (_ROOT / kind / each for each in (group, *group.parents)):
            # A group without a limit lacks the file, or has "max" in it.
            with suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                stat = folder / "memory.stat"
                counts = dict(map(str.split, stat.read_text().splitlines())) if stat.exists() else {}
                yield limit - used + int(counts.get(cached, 0)), limit
