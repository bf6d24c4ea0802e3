from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import npm_toolkit as nt
from npm_toolkit.cli.scheduler import _as_collection
from npm_toolkit.data.frames import opened, read_column
from npm_toolkit.data.matrix.inputs import as_rows
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.long import read_events, read_long
from npm_toolkit.reading.matrices import read_matrix
from npm_toolkit.reading.times import to_seconds

BUDGET = {"epsilon": 1, "delta": 1e-6}


def whole(matrix):
    return np.vstack(as_rows(matrix).collect(lambda block: block.dense().numpy()))


def test_a_folder_is_read_in_natural_order_with_its_ids(tmp_path):
    for n in (1, 2, 10):
        pd.DataFrame({"x": [n], "PatientID": [12345678900.0 + n]}).to_parquet(tmp_path / f"part.{n}.parquet")
    assert whole(tmp_path)[:, 0].tolist() == [1, 2, 10]
    matrix = read_matrix(tmp_path, Layout())
    assert matrix.row_ids == ["12345678901", "12345678902", "12345678910"]
    assert whole(matrix.values).tolist() == [[1], [2], [10]]


@pytest.mark.parametrize("on_dask", [False, True])
def test_partition_columns_are_kept(tmp_path, on_dask):
    frame = pd.DataFrame({"x": [1.0, 2, 3], "dose": [0.5, 2, 10], "id": ["007", "08", "9"]})
    frame.to_parquet(tmp_path, partition_cols=["dose", "id"])
    matrix = read_matrix(tmp_path, Layout())
    assert matrix.row_ids == ["007", "08", "9"]
    if on_dask:
        pytest.importorskip("dask.dataframe")
    values = _as_collection(matrix.values) if on_dask else matrix.values
    np.testing.assert_array_equal(whole(values), frame[["x", "dose"]])


def test_a_column_that_the_first_file_lacks_stops_the_run(tmp_path):
    pd.DataFrame({"a": [1.0]}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"a": [1.0], "b": [2.0]}).to_parquet(tmp_path / "1.parquet")
    for read in as_rows, partial(read_matrix, layout=Layout()):
        with pytest.raises(ValueError, match=r"0\.parquet has no column 'b'"):
            read(tmp_path)


def test_files_that_order_their_columns_differently_are_read_by_name(tmp_path):
    pd.DataFrame({"a": [1.0], "b": [20.0]}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"b": [40.0], "a": [3.0]}).to_parquet(tmp_path / "1.parquet")
    assert whole(tmp_path).tolist() == [[1, 20], [3, 40]]


def test_a_second_id_column_is_never_data(tmp_path):
    pd.DataFrame({"id": [1], "patient_id": [7], "x": [1.0]}).to_parquet(path := tmp_path / "x.parquet")
    assert read_matrix(path, Layout()).column_ids == ["x"]
    assert read_matrix(path, Layout(skip_columns=("id",))).row_ids == ["7"]


def test_a_dask_frame_may_hold_bool_and_nullable_columns():
    frames = pytest.importorskip("dask.dataframe")
    frame = pd.DataFrame({"a": [True, False], "b": [1, 2], "c": [0.5, 2], "d": [False, True]})
    nullable = frame.astype({"b": "Int64", "c": "Float32", "d": "boolean"})
    np.testing.assert_array_equal(whole(frames.from_pandas(nullable, 2)), frame.astype(float))


def test_a_folder_of_ratings_keeps_its_order_and_its_partition_column(tmp_path):
    pd.DataFrame({"user": [1, 2, 10], "item": "a", "rating": [3, 4, 5]}).to_parquet(
        tmp_path, partition_cols=["user"]
    )
    ratings = read_long(tmp_path, Layout())[0]
    assert (ratings["user"].tolist(), ratings["rating"].tolist()) == (["1", "2", "10"], [3, 4, 5])


def write_files(folder, *tables):
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{number}.parquet")


def test_ids_are_spelled_by_their_own_file(tmp_path):
    write_files(tmp_path, *({"id": [cell]} for cell in (2**53 + 1, 0.5, Decimal(10**20 + 1), "007", None)))
    expected = [str(2**53 + 1), "0.5", str(10**20 + 1), "007", None]
    assert read_column(opened(tmp_path), "id").to_pylist() == expected


def test_a_mark_is_matched_in_the_type_of_each_file(tmp_path):
    columns = np.array([-99.9, 0.1], "f4"), [-99.9, 0.1], ["-99.9", "0.1"]
    write_files(tmp_path, *({"x": column} for column in columns))
    values = read_matrix(tmp_path, Layout(missing=("-99.9",)), allow_missing=True).values
    np.testing.assert_array_equal(values[:, 0], [np.nan, float(np.float32(0.1)), np.nan, 0.1, np.nan, 0.1])


def test_events_keep_their_ids_and_times_when_rows_are_skipped(tmp_path):
    noon = pd.Timestamp("2024-04-03 14:00", tz="Europe/Paris")
    write_files(
        tmp_path,
        {
            "user": [2**53 + 1, None],
            "item": [1, 1],
            "count": [1, -1],
            "when": [noon, noon],
            "tags": [[1], []],
        },
        {"user": [0.5], "item": ["a"], "count": [2.0], "when": ["2024-04-03 12:00"], "tags": [[2]]},
    )
    events = read_events(tmp_path, Layout(missing=("-1",)), "when")[0]
    assert events["user"].tolist() == [str(2**53 + 1), "0.5"]
    assert to_seconds(events["time"]).tolist() == [noon.timestamp()] * 2


def test_a_column_may_be_both_stored_and_a_folders_name(tmp_path):
    (tmp_path / "year=2024").mkdir()
    write_files(tmp_path / "year=2024", {"year": [2024], "x": [1.0]})
    assert whole(tmp_path).tolist() == [[2024, 1]]


def test_one_file_decides_neither_the_order_of_the_columns_nor_the_index(tmp_path):
    write_files(tmp_path, {"b": [1.0], "a": [2.0]}, {"a": [2.0], "b": [1.0]})
    with pytest.raises(ValueError, match="another order"):
        nt.private_svd(tmp_path, 1, unit=nt.Row(1), **BUDGET)
    with pytest.raises(ValueError, match="another order"):
        nt.PrivatePCA(1, **BUDGET).fit(tmp_path)
    declared = nt.PrivatePCA(1, bounds={"a": (0, 2), "b": (0, 2)}, **BUDGET).fit(tmp_path)
    assert declared.components_.shape == (1, 2)
    pd.DataFrame({"a": [2.0], "b": [1.0]}).set_index("b").to_parquet(tmp_path / "0.parquet")
    with pytest.raises(ValueError, match="'b' is the index of only some files"):
        as_rows(tmp_path)


@pytest.mark.parametrize("place", [slice(4, 40), slice(400, 401), slice(-200, -8), slice(-4, None)])
def test_a_damaged_file_is_refused_by_name(tmp_path, place):
    table = pa.table({"x": np.random.default_rng(0).random(100)})
    pq.write_table(table, tmp_path / "0.parquet")
    pq.write_table(table, path := tmp_path / "bad.parquet", write_page_checksum=True, compression="none")
    data = bytearray(path.read_bytes())
    data[place] = bytes(byte ^ 255 for byte in data[place])
    path.write_bytes(data)
    readers = [
        as_rows,
        lambda folder: read_column(opened(folder), "x"),
        lambda folder: read_matrix(folder, Layout(missing=("9",))),
        lambda folder: _as_collection(opened(folder)).compute(scheduler="synchronous"),
    ]
    for read in readers:
        with pytest.raises((ValueError, OSError), match=r"bad\.parquet"):
            read(tmp_path)
