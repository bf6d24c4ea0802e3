"""A text file, packed or not, as lines."""

import bz2
import gzip
import json
import lzma
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from npm_toolkit.runtime.memory import host_memory

# Above the hundred million Netflix ratings, which are 2.6 GB as CSV.
MAX_UNPACKED_BYTES = 4 * 10**9
# Tables shrink about tenfold. Past this size, one that shrank by this ratio is not worth the wait.
_ALWAYS_UNPACKED_BYTES = 500 * 10**6
_MAX_RATIO = 250
# Beyond this, a file is measured before any more of it is kept.
_KEPT_BYTES = 2**27
_CHUNK_BYTES = 2**20
# The measured peak for each byte of text: its lines, its cells, and the offsets of both.
_MEMORY_PER_BYTE = 7
# Even an empty line takes eight indices of eight bytes.
_MEMORY_PER_LINE = 64


def content_suffix(path: Path) -> str:
    """Return the suffix of what a file holds, such as ".csv" for "a.csv.gz"."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            return Path(_only_member(path, archive)).suffix.lower()
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


def read_lines(path: Path, encoding: str | None) -> pa.Array:
    return pc.split_pattern(pa.array([_read_text(path, encoding)], pa.large_string()), "\n").flatten()


def check_unpacked_size(path: Path, n_bytes: int) -> None:
    limit = min(max(_MAX_RATIO * path.stat().st_size, _ALWAYS_UNPACKED_BYTES), MAX_UNPACKED_BYTES)
    if n_bytes > limit:
        raise ValueError(
            f"{path} unpacks to over {limit / 1e9:.2g} GB, the most for a file of its size. "
            "If it is a real table, unpack it, or save it as Parquet."
        )


def require_memory(path: Path, needed: int) -> None:
    if needed > (free := host_memory()[0]):
        raise MemoryError(
            f"Reading {path} needs more than the {free / 1e9:,.1f} GB of memory that is free. "
            "Drop the columns that are not needed, or save a matrix as .npy or Parquet, which are streamed."
        )


def _read_text(path: Path, encoding: str | None) -> str:
    require_memory(path, _MEMORY_PER_BYTE * path.stat().st_size)
    data = _unpack(path) if path.suffix.lower() in _OPENERS else path.read_bytes()
    require_memory(path, max(_MEMORY_PER_BYTE * len(data), _MEMORY_PER_LINE * data.count(b"\n")))
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path} line {line}: the text is not {error.encoding}. "
            "Name its encoding, such as --encoding cp1252 for a Western Windows file."
        ) from None
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown. Try utf-8, utf-16 or cp1252.") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _unpack(path: Path) -> bytes:
    with _OPENERS[path.suffix.lower()](path) as stream:
        start = stream.read(_KEPT_BYTES)
        size = len(start)
        while chunk := stream.read(_CHUNK_BYTES):
            size += len(chunk)
            check_unpacked_size(path, size)
            require_memory(path, _MEMORY_PER_BYTE * size)
        if size == len(start):
            return start
        stream.seek(0)
        return stream.read()


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        try:
            return archive.open(_only_member(path, archive))
        except RuntimeError:
            raise ValueError(f"{path} has a password or an unusual compression. Unpack it first.") from None


def _only_member(path: Path, archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
    if len(names) != 1:
        raise ValueError(f"{path} holds {len(names)} files. Unpack it, and pass the one with the table.")
    return names[0]


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}
