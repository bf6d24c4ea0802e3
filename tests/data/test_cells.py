import datetime
import enum
import itertools
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npm_toolkit.data.cells import CellError, to_ids, to_levels, to_numbers
from npm_toolkit.data.ratings.ids import Ids, encode
from npm_toolkit.reading.numbers import column_numbers

KEY = uuid.UUID(int=2**127 + 5)
CELLS = st.sampled_from(
    [None, 1, 2**53 + 1, 2**70, 0.1, 13.0, True, "1", "007", " a", "1.0", Decimal("2.50")]
)


@pytest.mark.parametrize(
    "column",
    [
        [13, 7, None],
        [" 13.0", "7", ""],
        np.array([13, 7, np.nan], "f4"),
        pd.Series([13, 7, None], dtype="Int8"),
        pd.Series(["13", 7, None], dtype="category"),
        pl.Series(["13", "7", None]),
        pl.Series(["13", "7", None], dtype=pl.Categorical),
        pa.chunked_array([[Decimal("13.00")], [Decimal("7.00"), None]]),
    ],
)
def test_every_source_gives_the_same_cells(column):
    assert to_ids(column).to_pylist() == ["13", "7", None]
    np.testing.assert_array_equal(to_numbers(column), [13, 7, np.nan])
    np.testing.assert_array_equal(column_numbers(column, marks=["7.0"]), [13, np.nan, np.nan])
    assert to_levels(column, [7, "13"]).tolist() == [1, 0, -1]


@given(st.lists(CELLS, max_size=5))
def test_a_cell_is_read_as_it_would_be_alone(cells):
    assert to_ids(cells).to_pylist() == [to_ids([cell])[0].as_py() for cell in cells]
    levels = [1, 2**53 + 1, 0.1, "a"]
    assert to_levels(cells, levels).tolist() == [to_levels([cell], levels)[0] for cell in cells]


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        ([True, False], ["true", "false"]),
        (["TRUE", "False"], [True, False]),
        (np.array([0.1, 0.2], "f4"), [0.1, 0.2]),
        (["01", "2.50"], [1, 2.5]),
        (["007", "7"], ["007", "7"]),
        (pd.to_datetime(["2020-01-01", "2021-01-01"]), ["2020-01-01", datetime.date(2021, 1, 1)]),
        (["north ", "e\u0301"], ["north", "é"]),
        (pa.array([2**53 + 1, 2**53 + 3]), [2**53 + 1, 2**53 + 3]),
    ],
)
def test_levels_match_by_text_or_by_value(column, levels):
    assert to_levels(column, levels).tolist() == [0, 1]


@pytest.mark.parametrize("column", [[KEY], [KEY.bytes], [str(KEY)], pa.array([KEY.bytes], pa.uuid())])
def test_a_uuid_has_one_spelling(column):
    assert to_ids(column).to_pylist() == [str(KEY)]


@pytest.mark.parametrize("cells", [[[1], [2]], [[1], [None]], [{"a": 1}, {"a": None}]])
def test_lists_and_records_are_no_ids(cells):
    for column in pa.array(cells), pd.Series(cells), pl.Series(cells):
        with pytest.raises(ValueError, match=r"groups must .* a list or a record"):
            encode(column, "groups")


def test_an_enum_is_its_value_beside_any_other_cell():
    arm = enum.Enum("Arm", {"FIRST": "a"}, type=str).FIRST
    for other in "7", 7:
        assert to_ids(pd.Series([arm, other], dtype=object)).to_pylist() == ["a", "7"]


def test_numbers_in_text():
    np.testing.assert_array_equal(to_numbers(["1.250,5", "−2", "TRUE"], decimal=","), [1250.5, -2, 1])
    for cell in "1,250", "inf", "1e999", "refused":
        with pytest.raises(CellError) as caught:
            to_numbers(["1", "1", cell])
        assert (caught.value.row, caught.value.cell) == (2, cell)


def test_stored_ids_are_found_however_they_were_spelled():
    assert Ids.from_text(["13.0", " a"]).find(encode([" a", "13.0", "b"], "ids")[0]).tolist() == [0, 1, -1]


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_plain_numbers_read_the_same_beside_a_cell_that_is_not_plain(decimal):
    def first(cells):
        try:
            return repr(column_numbers(pa.array(cells), ["-9.0", "7"], decimal)[0])
        except CellError:
            return "refused"

    cells = ["".join(each) for size in range(4) for each in itertools.product("1.e+-", repeat=size)]
    for cell in [*cells, "inf", "NAN", "nan(1)", "1e999", "0x1", "1_0", "1.250", "-9", "7.0", "-0", "1d2"]:
        assert first([cell]) == first([cell, "true"]), cell
