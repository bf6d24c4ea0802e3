import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.matrices import loaded, read_matrix

X = np.random.default_rng(0).standard_normal((6, 3))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.txt", lambda path: np.savetxt(path, X, header="three columns of noise, six rows")),
        ("x.csv", lambda path: pd.DataFrame(X).to_csv(path)),
        ("x.npy", lambda path: np.save(path, X)),
        ("x.npz", lambda path: np.savez(path, X=X, y=np.arange(6))),
        ("x.npz", lambda path: scipy.sparse.save_npz(path, scipy.sparse.csr_array(X))),
        ("x.mtx", lambda path: scipy.io.mmwrite(path, scipy.sparse.coo_array(X))),
    ],
)
def test_formats_are_read_exactly(tmp_path, name, save):
    save(tmp_path / name)
    values = read_matrix(tmp_path / name, Layout()).values
    np.testing.assert_array_equal(values.toarray() if scipy.sparse.issparse(values) else values, X)


def test_npy_and_parquet_stay_on_disk(tmp_path):
    np.save(tmp_path / "x.npy", X)
    assert isinstance(read_matrix(tmp_path / "x.npy", Layout()).values, np.memmap)
    pd.DataFrame(X, columns=list("abc")).assign(id=list("uvwxyz")).to_parquet(tmp_path / "x.parquet")
    matrix = read_matrix(tmp_path / "x.parquet", Layout(skip_columns=("b",)))
    np.testing.assert_array_equal(loaded(matrix.values), X[:, [0, 2]])
    assert (matrix.row_ids, matrix.column_ids) == (list("uvwxyz"), ["a", "c"])


def test_an_archive_of_several_matrices_needs_a_key(tmp_path):
    np.savez(tmp_path / "x.npz", a=X, b=2 * X)
    with pytest.raises(ValueError, match="--key"):
        read_matrix(tmp_path / "x.npz", Layout())
    np.testing.assert_array_equal(read_matrix(tmp_path / "x.npz", Layout(), key="b").values, 2 * X)


def test_a_hole_in_a_matrix_is_reported_with_its_line(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\n1,2\n3,\n")
    with pytest.raises(ValueError, match='line 3, column "b"'):
        read_matrix(tmp_path / "x.csv", Layout())
