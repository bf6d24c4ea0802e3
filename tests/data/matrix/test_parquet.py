import shutil
import tempfile
import weakref
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from npm_toolkit.data.matrix import parquet
from npm_toolkit.data.matrix.inputs import as_rows

MATRIX = np.random.default_rng(0).standard_normal((100, 5), dtype=np.float32)
FRAME = pd.DataFrame(MATRIX, columns=list("abcde"))


def whole(rows):
    return rows.stack(lambda block: block.dense()).numpy()


@pytest.fixture(autouse=True)
def thirty_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(parquet, "_STRETCH_BYTES", MATRIX[:30].nbytes)
    monkeypatch.setattr(parquet, "_DECODED_CELLS", 50)


@pytest.fixture
def decoded(monkeypatch):
    """The height of each stretch that is decoded. The one before it must be gone by then."""
    heights, alive, decode = [], [], parquet.Stretch.decode

    def watched(stretch):
        assert not any(array() is not None for array in alive)
        matrix = decode(stretch)
        heights.append(len(matrix))
        alive.append(weakref.ref(matrix.base))
        return matrix

    monkeypatch.setattr(parquet.Stretch, "decode", watched)
    return heights


def test_a_pass_holds_one_stretch_of_row_groups_at_a_time(tmp_path, decoded):
    FRAME.to_parquet(tmp_path / "m.parquet", row_group_size=14)
    np.testing.assert_array_equal(whole(as_rows(tmp_path / "m.parquet")), MATRIX)
    assert decoded == [28, 28, 28, 16] * 2


def test_one_large_row_group_is_decoded_once_and_leaves_no_file(tmp_path, decoded, monkeypatch):
    FRAME.to_parquet(tmp_path / "m.parquet")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rows = as_rows(tmp_path / "m.parquet")
    np.testing.assert_array_equal(whole(rows), MATRIX)
    assert decoded == [100]
    assert [path.name for path in tmp_path.iterdir()] == ["m.parquet"]


def test_a_full_temporary_folder_stops_only_a_large_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100))
    FRAME.to_parquet(tmp_path / "small.parquet", row_group_size=30)
    assert as_rows(tmp_path / "small.parquet").n_rows == 100
    FRAME.to_parquet(tmp_path / "large.parquet")
    with pytest.raises(OSError, match="TMPDIR"):
        as_rows(tmp_path / "large.parquet")


def test_files_may_differ_in_the_order_and_types_of_their_columns(tmp_path):
    FRAME[["a", "b"]].to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"b": [Decimal("0.5")], "a": [2**24 + 1]}).to_parquet(tmp_path / "1.parquet")
    np.testing.assert_array_equal(whole(as_rows(tmp_path)), [*MATRIX[:, :2], [2**24 + 1, 0.5]])


def test_a_file_that_lacks_a_column_is_named(tmp_path):
    FRAME.to_parquet(tmp_path / "0.parquet")
    FRAME.drop(columns="c").to_parquet(tmp_path / "1.parquet")
    with pytest.raises(ValueError, match=r"1\.parquet has no column 'c'"):
        as_rows(tmp_path)


def test_an_empty_cell_is_reported_with_its_row(tmp_path):
    frame = pd.DataFrame({"a": True, "b": pd.array([1] * 90 + [None])})
    frame.to_parquet(tmp_path / "m.parquet", row_group_size=20)
    with pytest.raises(ValueError, match=r"Row 90 .*NaN"):
        as_rows(tmp_path / "m.parquet")


def test_an_empty_file_needs_no_columns(tmp_path):
    FRAME.to_parquet(tmp_path / "0.parquet")
    pd.DataFrame().to_parquet(tmp_path / "1.parquet")
    np.testing.assert_array_equal(whole(as_rows(tmp_path)), MATRIX)


def test_a_file_without_rows_is_an_empty_matrix(tmp_path):
    FRAME[:0].to_parquet(tmp_path / "m.parquet")
    assert whole(as_rows(tmp_path / "m.parquet")).shape == (0, 5)
