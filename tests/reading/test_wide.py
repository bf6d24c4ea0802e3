import numpy as np
import pandas as pd
import pytest

from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.wide import read_wide

VALUES = np.array([[4.5, np.nan, 2], [np.nan, np.nan, np.nan], [1, 3, -2.5], [np.nan, 5, np.nan], [2, 2, 2]])
BARE = "4.5,,2\n,,\n1,3,-2.5\n,5,\n2,2,2\n"
NAMES, NUMBERS = ["007", "bo", "cy", "di", "ed"], ["11", "12", "15", "16", "19"]


def labelled(ids):
    return "".join(f"{user},{line}\n" for user, line in zip(ids, BARE.splitlines(), strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        (tmp_path / "wide.csv").write_text(content)
        return read_wide(tmp_path / "wide.csv", Layout(wide=True, **flags))

    return read


@pytest.mark.parametrize(
    ("content", "users", "items"),
    [
        (BARE, None, None),
        ("A,B,C\n" + BARE, None, "ABC"),
        (labelled(NAMES), NAMES, None),
        ("user,A,B,C\n" + labelled(NUMBERS), NUMBERS, "ABC"),
        ("who,A,B,C\n" + labelled(NAMES), NAMES, "ABC"),
        ("user,1,2,3\n" + labelled(NAMES), NAMES, "123"),
        (",0,1,2\n" + labelled(NUMBERS), NUMBERS, "012"),
        ("Survey,,,\nuser,A,B,C\n" + labelled(NAMES) + ",,,\n", NAMES, "ABC"),
        (("user,A,B,C\n" + labelled(NAMES)).replace(",", ";").replace(".", ","), NAMES, "ABC"),
        ("user,A,B,C,remark,\n" + labelled(NAMES).replace("\n", ",seen,\n"), NAMES, "ABC"),
        ("4.5 NA 2\nNA NA NA\n1 3 -2.5\nnan 5 nan\n2 2 2\n", None, None),
    ],
)
def test_layouts(read, content, users, items):
    grid = read(content)
    np.testing.assert_array_equal(grid.values, VALUES)
    assert (grid.row_ids, grid.column_ids) == (users, items and list(items))


@pytest.mark.parametrize(
    ("content", "message", "flags"),
    [
        (labelled(NUMBERS), "--id-column 1", {"id_column": "1"}),
        ("0,1,2\n" + BARE, "--header", {"header": True}),
        ("Kunde,1,2,3\n\n" + labelled(["1", *NAMES[1:]]), "--header", {"header": True}),
        ("who,10,20,30\n" + labelled(NAMES[::-1]), "--header", {"header": True}),
        ("4.5,?,2\n?,?,?\n1,3,-2.5\n?,5,?\n2,2,2\n", '--missing "[?]"', {"missing": ("?",)}),
        ("2,4.5,99,2\n0,99,99,99\n3,1,3,-2.5\n1,99,5,99.0\n3,2,2,2\n", "--missing 99", {"missing": ("99",)}),
        ("id,A,B,C,C\n" + labelled(NAMES).replace("\n", ",1\n"), "column 5", {"skip_columns": ("5",)}),
    ],
)
def test_an_error_names_the_flag_that_settles_it(read, content, message, flags):
    with pytest.raises(ValueError, match=message):
        read(content)
    np.testing.assert_array_equal(read(content, **flags).values, VALUES)


def test_a_count_column_is_found_even_where_it_equals_the_missing_mark(read):
    rows = [[n, *[1.5] * n, *[99] * (100 - n)] for n in (36, 99, 100, 50, 36)]
    grid = read("\n".join(",".join(map(str, row)) for row in rows), missing=("99",))
    assert (~np.isnan(grid.values)).sum(axis=1).tolist() == [36, 99, 100, 50, 36]


def test_a_row_of_totals_is_not_a_user(read):
    with pytest.raises(ValueError, match=r"line 7.*summary"):
        read("user,A,B,C\n" + labelled(NAMES) + "Total,7.5,10,1.5\n")


def test_a_frame_saved_by_pandas_reads_back(tmp_path):
    frame = pd.DataFrame(VALUES, NAMES, list("ABC"))
    frame.to_parquet(tmp_path / "w.parquet")
    frame.to_excel(tmp_path / "w.xlsx")
    for name in ("w.parquet", "w.xlsx"):
        pd.testing.assert_frame_equal(read_wide(tmp_path / name, Layout(wide=True)).labelled(), frame)


def test_the_long_form_has_the_known_cells(read):
    long = read("user,A,B\nann,1,\nbo,,2\nann,,3\n").to_long()
    assert long.to_numpy().tolist() == [["ann", "A", 1], ["bo", "B", 2], ["ann", "B", 3]]
