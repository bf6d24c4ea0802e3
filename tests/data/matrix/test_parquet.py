import shutil
import tempfile
from decimal import Decimal
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt
from npm_toolkit.data.matrix import parquet
from npm_toolkit.data.matrix.inputs import as_rows

MATRIX = np.random.default_rng(0).standard_normal((100, 5), dtype=np.float32)
FRAME = pd.DataFrame(MATRIX, columns=list("abcde"))


def whole(rows):
    return rows.stack(lambda block: block.dense()).numpy()


@pytest.fixture(autouse=True)
def thirty_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(parquet, "SMALL_BYTES", MATRIX[:30].nbytes)
    monkeypatch.setattr(parquet, "_DECODED_CELLS", 50)
    monkeypatch.setattr(parquet, "_TILE_ROWS", 8)
    monkeypatch.setattr(parquet, "_TILE_COLUMNS", 3)


@pytest.fixture
def decoded(monkeypatch):
    """The height of each stretch that is decoded."""
    heights, decode = [], parquet.Stretch.decode

    def watched(stretch, target):
        heights.append(stretch.n_rows)
        decode(stretch, target)

    monkeypatch.setattr(parquet.Stretch, "decode", watched)
    return heights


@pytest.fixture
def path(tmp_path):
    FRAME.to_parquet(tmp_path / "m.parquet", row_group_size=14)
    return tmp_path / "m.parquet"


def leave_free(monkeypatch, n_bytes):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=n_bytes))


@pytest.mark.parametrize(("height", "stretches"), [(14, [28, 28, 28, 16]), (70, [70, 30]), (100, [100])])
def test_rows_are_decoded_once_and_leave_no_file(height, stretches, tmp_path, decoded, monkeypatch):
    FRAME.to_parquet(tmp_path / "m.parquet", row_group_size=height)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rows = as_rows(tmp_path / "m.parquet")
    np.testing.assert_array_equal(whole(rows), MATRIX)
    assert decoded == stretches
    assert all(rows.executor.collect(lambda part: part.matrix.flags.carray))
    assert [path.name for path in tmp_path.iterdir()] == ["m.parquet"]


def test_a_transform_decodes_once_and_keeps_nothing(path, decoded, monkeypatch):
    pca = nt.PrivatePCA(2, bounds=(-3, 3), epsilon=9, delta=1e-6, random_state=0).fit(FRAME)
    monkeypatch.delattr(parquet, "KeptRows")
    np.testing.assert_allclose(pca.transform(path), pca.transform(FRAME))
    assert decoded == [28, 28, 28, 16]


def test_rows_beyond_half_of_the_free_disk_are_decoded_again(path, decoded, monkeypatch):
    leave_free(monkeypatch, 2 * MATRIX[:60].nbytes)
    np.testing.assert_array_equal(whole(as_rows(path)), MATRIX)
    assert decoded == [28, 28, 28, 16, 28, 16]


def test_a_temporary_folder_in_memory_takes_half_of_what_is_free(path, decoded, monkeypatch):
    monkeypatch.setattr(parquet, "host_memory", lambda: (100 - 20 * len(decoded), 100))
    np.testing.assert_array_equal(whole(as_rows(path)), MATRIX)
    assert decoded == [28, 28, 28, 16, 28, 16]


def test_a_write_that_fails_halfway_ends_the_keeping(monkeypatch):
    file = parquet.KeptRows(MATRIX.shape, MATRIX.dtype)
    kept = file.keep(range(30), MATRIX[:30])
    with monkeypatch.context() as full_disk:
        full_disk.setattr(file, "_file", SimpleNamespace(write=lambda data: data.nbytes - 1))
        assert file.keep(range(30, 60), MATRIX[30:60]) is None
    assert file.keep(range(30, 60), MATRIX[30:60]) is None
    np.testing.assert_array_equal(kept, MATRIX[:30])


def test_later_passes_need_no_more_disk_and_no_seeded_result_hangs_on_it(tmp_path, monkeypatch):
    FRAME.astype(float).to_parquet(tmp_path / "m.parquet", row_group_size=40)
    fit = partial(nt.private_svd, tmp_path / "m.parquet", 2, unit=nt.Row(3), epsilon=9, delta=1e-6, seed=0)
    expected = fit().components
    leave_free(monkeypatch, 2 * MATRIX[:40].nbytes)
    np.testing.assert_array_equal(fit().components, expected)
    rows = as_rows(tmp_path / "m.parquet")
    leave_free(monkeypatch, 0)
    np.testing.assert_array_equal(whole(rows), MATRIX)


def test_a_full_temporary_folder_stops_only_a_large_row_group(tmp_path, monkeypatch):
    leave_free(monkeypatch, 10)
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
