import gzip
import io
import zipfile

import numpy as np
import pytest

from npm_toolkit.data import limits
from npm_toolkit.reading.arrays import load_array

SPARSE = "%%MatrixMarket matrix coordinate real general\n"
DENSE = "%%MatrixMarket matrix array real general\n"


@pytest.mark.parametrize(("name", "pack"), [("x.mtx", bytes), ("x.mtx.gz", gzip.compress)])
def test_fortran_exponents_are_read(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(f"{SPARSE}% d\n1 3 3\n1 1 1.5D+03\n1 2 -2d-1\n1 3 1.5-100".encode()))
    assert load_array(tmp_path / name, None).toarray().tolist() == [[1500, -0.2, 1.5e-100]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{DENSE}0 0\n", "empty"),
        (f"{DENSE}9000000 9000000\n1\n", "needs about"),
        (f"{SPARSE}{10**9} 5 1\n1 1 1\n", "rows, and the limit"),
        (f"{SPARSE}5 {10**9} 1\n1 1 1\n", "columns, and the limit"),
        (f"{SPARSE}{10**20} 5 1\n1 1 1\n", "too large"),
        (f"{SPARSE}5 5 {10**13}\n1 1 1\n", "needs about"),
        (f"{SPARSE}5 5 1\n1 1 1,5\n", "line 3 holds ','"),
        (f"{SPARSE}5 5 1\n9 1 1\n", "out of bounds"),
        ("", "banner"),
    ],
)
def test_a_bad_market_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "x.mtx").write_text(text)
    with pytest.raises((ValueError, MemoryError), match=cause):
        load_array(tmp_path / "x.mtx", None)


def test_files_that_unpack_too_far_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SMALL_BYTES", 1000)
    monkeypatch.setattr("npm_toolkit.storage.packed.MAX_UNPACKED_BYTES", 1000)
    (tmp_path / "x.mtx.gz").write_bytes(gzip.compress(f"{SPARSE}1 1 1\n".encode() + b"\n" * 10**6))
    np.savez_compressed(tmp_path / "x.npz", np.zeros((100, 100)))
    for name in ("x.mtx.gz", "x.npz"):
        with pytest.raises(ValueError, match="unpacks to"):
            load_array(tmp_path / name, None)


@pytest.mark.parametrize("shape", [(10**9, 10**3), (10**10, 10**10), (10**30, 2)])
def test_a_header_that_promises_too_much_is_refused(tmp_path, shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": shape})
    (tmp_path / "x.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    for name in ("x.npy", "x.npz"):
        with pytest.raises(ValueError, match=f"Cannot read .*{name}"):
            load_array(tmp_path / name, None)


@pytest.mark.parametrize("indices", [{}, {"indices": [10**6]}, {"indices": [-1]}])
def test_a_sparse_archive_with_bad_indices_is_damaged(tmp_path, indices):
    np.savez(tmp_path / "x.npz", format=b"csr", shape=[1, 2], data=[1.0], indptr=[0, 1], **indices)
    with pytest.raises(ValueError, match="damaged"):
        load_array(tmp_path / "x.npz", None)
