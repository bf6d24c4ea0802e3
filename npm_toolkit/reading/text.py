"""A text file, packed or not, as UTF-8 bytes with plain line ends."""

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

from npm_toolkit.data.limits import CHUNK, require_host_memory
from npm_toolkit.storage.packed import check_unpacked_size

# The measured peak is below the sum of these: copies of the text, and each cell's offset and number.
MEMORY_PER_BYTE = 4
MEMORY_PER_CELL = 14


def read_text(path: Path, encoding: str | None) -> bytes:
    require_memory(path, MEMORY_PER_BYTE * path.stat().st_size)
    data = _unpack(path) if path.suffix.lower() in _OPENERS else path.read_bytes()
    try:
        data = data.decode(encoding or json.detect_encoding(data)).encode()
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise ValueError(
            f"{path} line {line}: the text is not {encoding or 'UTF-8'}. "
            "Name its encoding, such as --encoding cp1252 for a Western Windows file."
        ) from None
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown. Try utf-8, utf-16 or cp1252.") from None
    return data.removeprefix("\ufeff".encode()).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def rewrite(text: bytes, pattern: str, replacement: str) -> bytes:
    """Replace each match, in time that is linear in the text. ``^`` and ``$`` match at each line."""
    whole = pa.array([text], pa.large_binary())
    return bytes(pc.replace_substring_regex(whole, f"(?m){pattern}", replacement)[0].as_py())


def content_suffix(path: Path) -> str:
    """Return the suffix of what a file holds, such as ".csv" for "a.csv.gz"."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            return Path(_only_member(path, archive)).suffix.lower()
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


def require_memory(path: Path, needed: int) -> None:
    advice = "Drop the columns that are not needed, or save a matrix as .npy or Parquet, which are streamed."
    require_host_memory(needed, f"Reading {path}", advice)


def _unpack(path: Path) -> bytes:
    chunks: list[bytes] = []
    with _OPENERS[path.suffix.lower()](path) as stream:
        while chunk := stream.read(CHUNK):
            check_unpacked_size(path, n_bytes := len(chunks) * CHUNK + len(chunk))
            require_memory(path, MEMORY_PER_BYTE * n_bytes)
            chunks.append(chunk)
    return b"".join(chunks)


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
