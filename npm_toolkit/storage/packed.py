"""Refuse a compressed file that would unpack to more than it plausibly holds, or than memory does."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from npm_toolkit.data import limits

# Above the hundred million Netflix ratings, which are 2.6 GB as CSV.
MAX_UNPACKED_BYTES = 8 * 10**9
# Tables shrink about tenfold, and real numbers less.
_MAX_RATIO = 500


def check_unpacked_size(path: Any, content: Any, ratio: float = _MAX_RATIO) -> None:
    """Check a number of unpacked bytes, or the members of a zip archive, against the size of their file."""
    n_bytes = content if isinstance(content, int) else sum(each.file_size for each in content.infolist())
    packed = Path(path).stat().st_size
    limit = max(min(ratio * packed, MAX_UNPACKED_BYTES), packed, limits.SMALL_BYTES)
    advice = "Save it uncompressed, or as .npy or Parquet, which are streamed."
    if n_bytes > limit:
        raise ValueError(
            f"{path} unpacks to over {limit / 1e9:.2g} GB, the most for a file of its size. {advice}"
        )
    limits.require_host_memory(n_bytes, f"Unpacking {path}", advice)


def declared_shapes(archive: Any) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array in a zip archive. Refuse a header that promises more than it holds."""
    shapes = {}
    for member in archive.infolist():
        if (name := member.filename.removesuffix(".npy")) != member.filename:
            with archive.open(member) as stream:
                first = np.lib.format.read_magic(stream) == (1, 0)
                read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shapes[name], _, dtype = read(stream)
            if not dtype.hasobject and math.prod(shapes[name]) * dtype.itemsize > member.file_size:
                raise ValueError(f"its array {name} declares the shape {shapes[name]}, and holds less")
    return shapes
