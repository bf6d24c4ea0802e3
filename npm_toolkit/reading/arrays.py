"""A matrix from .npy, .npz or Matrix Market, checked against what its file declares."""

import gzip
import io
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from npm_toolkit.data.limits import CHUNK, check_side, require_host_memory
from npm_toolkit.data.matrix.sparse_checks import checked_sparse
from npm_toolkit.storage.packed import check_unpacked_size, declared_shapes

# An entry as text, as parsed, and as compressed rows.
_ENTRY_BYTES = 64
_FORTRAN_EXPONENTS = bytes.maketrans(b"dD", b"eE")
_ALPHABET = b"0123456789+-.eE \t\r\nnaiftyNAIFTY"
_STRAY = re.compile(b"[^%s]" % re.escape(_ALPHABET))
# Fortran drops the letter from an exponent of three digits: 1.5-100.
_BARE_EXPONENT = re.compile(rb"[+-](?<=[\d.][+-])")


def load_array(path: Path, key: str | None) -> Any:
    """Return a two-dimensional array, memory map or sparse array of real numbers."""
    try:
        values = _read_market(path) if ".mtx" in path.name.lower() else _load_numpy(path, key)
    except MemoryError as error:
        raise MemoryError(f"Cannot read {path}: {error}") from None
    except Exception as error:  # The zip, NumPy and SciPy readers each have errors of their own.
        raise ValueError(f"Cannot read {path}: {error}") from None
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise ValueError(
            f"{path} holds {values.dtype} of shape {values.shape}. Pass a matrix of real numbers."
        )
    return values


def _load_numpy(path: Path, key: str | None) -> Any:
    with np.errstate(over="ignore"):
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded as archive:
        # A dense matrix that is mostly zeros shrinks by any ratio.
        check_unpacked_size(path, archive.zip, ratio=math.inf)
        shapes = declared_shapes(archive.zip)
        if {"format", "shape", "data"} <= set(shapes):
            return _load_sparse(path, archive)
        names = [key] if key else [name for name, shape in shapes.items() if len(shape) == 2]
        if len(names) != 1 or names[0] not in shapes:
            raise ValueError(f"it holds the arrays {', '.join(archive)}. Choose a matrix with --key.")
        return archive[names[0]]


def _load_sparse(path: Path, archive: Any) -> Any:
    for length, what in zip(archive["shape"].tolist(), ("rows", "columns"), strict=False):
        check_side(length, what)
    try:
        matrix = scipy.sparse.load_npz(path)
    except KeyError as error:
        raise ValueError(f"The sparse matrix is damaged: {error.args[0]}. Save it again.") from None
    return checked_sparse(matrix) if matrix.ndim == 2 else matrix


def _read_market(path: Path) -> Any:
    """Return the matrix, dense or sparse. Its declared shape is checked before its entries are read.

    SciPy trusts the header, and reads a number only up to its first odd character.
    """
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        header = _header(stream)
        _check_declared(header)
        text = io.BytesIO()
        n_lines = header.count(b"\n")
        text.write(header)
        while chunk := stream.read(CHUNK):
            rest = stream.readline(CHUNK)
            if len(rest) == CHUNK:
                raise ValueError("it has a line of several megabytes. Write one entry on each line.")
            text.write(_numbers(chunk + rest, n_lines))
            n_lines += chunk.count(b"\n") + rest.count(b"\n")
            check_unpacked_size(path, text.tell())
    text.write(b"\n")
    text.seek(0)
    return scipy.io.mmread(text, spmatrix=False)


def _header(stream: Any) -> bytes:
    # Read as integers, a value of 1.5 would become 1.
    header = bytearray(re.sub(rb"(?i)\b(unsigned-)?integer\b", b"real", stream.readline(CHUNK)))
    while len(header) < CHUNK and (line := stream.readline(CHUNK)):
        header += line
        if line.strip()[:1] not in (b"", b"%"):
            return bytes(header)
    raise ValueError("it does not start with a Matrix Market banner and a line that gives the shape.")


def _check_declared(header: bytes) -> None:
    try:
        n_rows, n_columns, n_entries, form, *_ = scipy.io.mminfo(io.BytesIO(header + b"\n"))
    except OverflowError:
        raise ValueError("its header declares a shape too large to count. Correct that line.") from None
    if min(n_rows, n_columns) < 1:
        raise ValueError(f"it declares {n_rows} rows and {n_columns} columns, so it is empty.")
    check_side(n_rows, "rows")
    check_side(n_columns, "columns")
    what = f"Reading {n_entries:,} declared entries"
    need = n_entries * (_ENTRY_BYTES if form == "coordinate" else _ENTRY_BYTES // 2)
    require_host_memory(need, what, "Check the header, or save the matrix as .npy or .npz.")


def _numbers(chunk: bytes, n_lines_above: int) -> bytes:
    chunk = chunk.translate(_FORTRAN_EXPONENTS)
    if chunk.translate(None, _ALPHABET) and (stray := _STRAY.search(chunk)):
        line = n_lines_above + chunk.count(b"\n", 0, stray.start()) + 1
        raise ValueError(f"line {line} holds {repr(stray[0])[1:]}. Write numbers as 1.5 or 1.5e3.")
    return _BARE_EXPONENT.sub(rb"e\g<0>", chunk)
