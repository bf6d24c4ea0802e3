"""Formats, dialects and limits, each against the clean file's result."""

import bz2
import csv
import gzip
import json
import lzma

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.long import read_events, read_id_list, read_long
from npm_toolkit.reading.matrices import read_matrix
from npm_toolkit.reading.wide import read_wide

RECORDS = [("ann", "Heat", 4.5), ("bo", "Up", 3.0), ("ann", "Up", 1.0)]
BODY = "ann,Heat,4.5\nbo,Up,3\nann,Up,1\n"
CLEAN = "user,item,rating\n" + BODY
JSON_LINES = "".join(
    json.dumps({"asin": item, "tags": [1], "reviewerID": user, "overall": value} | {user: "\ud83d"}) + "\n"
    for user, item, value in RECORDS
)
# Longer than the csv module allows a cell to be.
LONG_TEXT = ("a" * 98 + ", ") * 1500
VALUES = np.random.default_rng(0).normal(size=(30, 3)).round(2)
SHUFFLED = np.random.default_rng(0).permutation(30)


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def records(path, **flags):
    return list(read_long(path, Layout(**flags))[0].itertuples(index=False, name=None))


FILES = {
    "r.csv.bz2": bz2.compress(CLEAN.encode()),
    "r.csv.xz": lzma.compress(CLEAN.encode()),
    "r.jsonl": JSON_LINES,
    "r.json.gz": gzip.compress(JSON_LINES.encode()),
    "comment_above.csv": "# made by me, in 2024, 3\n" + BODY,
    "comment_above_header.csv": "% one, two, three\n" + CLEAN,
    "comments_inside.csv": CLEAN.replace("bo,", '# cy,"Up,2\n% cy,Up,2\n#note\nbo,'),
    "comments.txt": "# 3 2\n" + BODY.replace(",", " ") + "## 1 2\n",
    "marked_header.csv": "# rating,user,item\n4.5,ann,Heat\n3,bo,Up\n1,ann,Up\n",
    "r_table.txt": '"user" "item" "rating"\n"1" "ann" "Heat" 4.5\n"2" "bo" "Up" 3\n"3" "ann" "Up" 1\n',
    "long_cell.csv": f'user,item,rating,text\nann,Heat,4.5,"{LONG_TEXT}"\nbo,Up,3,\nann,Up,1,\n',
    "mark_in_a_cell.csv": 'user,item,rating,text\nann,Heat,4.5,"a\n# b"\nbo,Up,3,\nann,Up,1,\n',
    "inches.tsv": 'user\titem\trating\tnote\nann\tHeat\t4.5\t\nbo\tUp\t3\t12"\nann\tUp\t1\ta "b"\n',
}


@pytest.mark.parametrize("name", FILES)
def test_every_file_gives_the_clean_result(write, name):
    limit = csv.field_size_limit()
    assert records(write(FILES[name], name)) == RECORDS
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("line", "flags", "added"),
    [
        ("#cy,Up,2", {"comments": "#"}, []),
        ("#cy,Up,2", {"comments": "none"}, [("#cy", "Up", 2)]),
        ('cy,"Up" 2,2', {"quotes": "none"}, [("cy", '"Up" 2', 2)]),
        ('cy,"12\\"",2', {"quotes": "backslash"}, [("cy", '12"', 2)]),
    ],
)
def test_an_error_names_the_flag_that_settles_it(write, line, flags, added):
    path = write(f"{CLEAN}{line}\n")
    with pytest.raises(ValueError, match=f"line 5.*--{next(iter(flags))}"):
        records(path)
    assert records(path, **flags) == RECORDS + added


def test_a_mark_may_start_an_id(write):
    assert records(write(CLEAN + '"# 1",Up,2\n'))[-1] == ("# 1", "Up", 2)
    assert list(read_id_list(write("Up\n#Alive\nHeat\n"), "item", None)) == ["Up", "#Alive", "Heat"]


def test_a_json_number_keeps_its_value_under_any_decimal_mark(write):
    text = '{"user": 13.0, "item": "a", "rating": 1.125}\n{"user": 7, "item": "a", "rating": "1.125"}'
    assert records(write(text, "r.jsonl"), decimal=",") == [("13", "a", 1.125), ("7", "a", 1125)]


def test_a_workbook_number_keeps_its_value_under_any_decimal_mark(tmp_path):
    ratings = [1.234, "1.234", -2.5, "2,5", -1.5e-20]
    frame = pd.DataFrame({"user": list("abcde"), "item": "x", "rating": ratings})
    frame.to_excel(tmp_path / "r.xlsx", index=False)
    found = [rating for *_, rating in records(tmp_path / "r.xlsx", decimal=",")]
    assert found == [1.234, 1234, -2.5, 2.5, -1.5e-20]


@pytest.mark.parametrize("kind", [object, "large_string[pyarrow]", "category"])
def test_any_type_of_parquet_text_has_its_decimal_mark_checked(tmp_path, kind):
    path = tmp_path / "r.parquet"
    pd.DataFrame({"user": "a", "item": "x", "rating": pd.Series(["1,250"], dtype=kind)}).to_parquet(path)
    with pytest.raises(ValueError, match="fraction or thousands"):
        records(path)
    assert records(path, decimal=",") == [("a", "x", 1.25)]


def test_parquet_is_read_by_type(tmp_path):
    columns = {"user": [12345678901.0, 2.0], "item": [b"a", b"b"], "rating": [0.1, 3], "x": [b"\xff", b""]}
    pd.DataFrame(columns).to_parquet(tmp_path / "r.parquet")
    assert records(tmp_path / "r.parquet") == [("12345678901", "a", 0.1), ("2", "b", 3)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.mat", "x", r"a \.mat file"),
        ("r.tar.gz", "x", "tar file.*Unpack"),
        ("r.xlsx.gz", "x", "Unpack"),
        ("r.bz2", CLEAN, "damaged"),
        ("r.xz", CLEAN, "damaged"),
        ("r.json", "[\n{}]", "line 1.*JSON lines"),
        ("r.jsonl", JSON_LINES + '\n{"reviewerID": "a", "asin": "b"}', "line 5"),
        ("r.csv", CLEAN + "cy,Up,\x1b[31m" + "x" * 999, r'"\\x1b\[31mx{55}\.\.\." is not'),
    ],
    ids=lambda value: value[:8],
)
def test_a_refusal_names_its_cause(write, name, content, message):
    with pytest.raises(ValueError, match=message):
        records(write(content, name))


def test_unpacking_stops_at_the_limit(write, monkeypatch):
    path = write(gzip.compress((CLEAN + BODY * 99).encode()), "r.gz")
    assert records(path) == RECORDS * 100
    monkeypatch.setattr("npm_toolkit.data.limits.SMALL_BYTES", 1000)
    monkeypatch.setattr("npm_toolkit.storage.packed.MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(ValueError, match="unpacks to over"):
        records(path)


def test_a_stray_cell_is_named(tmp_path):
    book = openpyxl.Workbook()
    for row in RECORDS:
        book.active.append(row)
    book.active["XFD1048576"] = "x"
    book.save(path := tmp_path / "r.xlsx")
    with pytest.raises(ValueError, match="cell XFD1048576 "):
        records(path)


def test_what_is_no_table_is_refused_before_it_is_parsed(write, monkeypatch):
    monkeypatch.setattr("npm_toolkit.data.limits.SMALL_BYTES", 10**6)
    with pytest.raises(ValueError, match="a line of over"):
        read_matrix(write("1," * 600_000), Layout())
    with pytest.raises(ValueError, match="unpacks to over"):
        read_matrix(write(gzip.compress(b"," * 4_000_000), "x.gz"), Layout())


def test_stata_files_give_their_codes(tmp_path):
    pd.DataFrame(RECORDS, columns=["user", "item", "rating"]).to_stata(tmp_path / "r.dta", write_index=False)
    assert records(tmp_path / "r.dta", private=True) == RECORDS


def test_a_stata_year_is_a_number_and_a_date_is_a_date(tmp_path):
    dates = pd.to_datetime(["2001-01-01", None, "1965-05-19"])
    frame = pd.DataFrame({"user": list("abc"), "item": list("xyz"), "year": dates, "date": dates})
    frame.to_stata(path := tmp_path / "t.dta", write_index=False, convert_dates={"year": "ty", "date": "td"})
    found = read_matrix(path, Layout(skip_columns=("item",)), allow_missing=True)
    np.testing.assert_array_equal(found.values[:, 0], [2001, np.nan, 1965])
    assert read_events(path, Layout(columns=("user", "item")), "date")[0]["time"][2] == dates[2]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"t\.dta is damaged"):
        records(path)


def test_an_spss_file_takes_an_encoding_and_is_refused_if_cut_short(tmp_path, write):
    pyreadstat.write_sav(pd.DataFrame(RECORDS, columns=["user", "item", "rating"]), tmp_path / "r.sav")
    assert records(tmp_path / "r.sav") == RECORDS
    saved = (tmp_path / "r.sav").read_bytes()
    western = write(saved.replace(b"Heat", "Héat".encode("cp1252")), "w.sav")
    with pytest.raises(ValueError, match="--encoding"):
        records(western)
    assert records(western, encoding="cp1252")[0][1] == "Héat"
    for size in 10, 300, len(saved) - 9:
        with pytest.raises(ValueError, match=r"cut\.sav is damaged"):
            records(write(saved[:size], "cut.sav"))


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_a_survey_export_has_more_rows_in_its_header(tmp_path, name, private):
    rows = [["How much,\nin all?", "Why?"], ['{"ImportId":"QID1"}', '{"ImportId":"QID2"}'], [1.5, 2], [3, 4]]
    frame, path = pd.DataFrame(rows, columns=["Q1", "Q2"]), tmp_path / name
    (frame.to_csv if name == "t.csv" else frame.to_excel)(path, index=False)
    with pytest.raises(ValueError, match="--header-rows"):
        read_matrix(path, Layout(header_rows=2, private=private))
    found = read_matrix(path, Layout(header_rows=3, private=private))
    assert (found.column_ids, found.values.tolist()) == (["Q1", "Q2"], [[1.5, 2], [3, 4]])


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("time", ["1/{}/2024 14:30:00", "2024-01-0{}", "14:3{}"])
def test_a_wide_file_that_starts_with_times_needs_the_flag(write, time, private):
    path = write(f"Timestamp,a,b\n{time.format(1)},1,2\n{time.format(2)},3,4\n")
    with pytest.raises(ValueError, match="--id-column Timestamp"):
        read_wide(path, Layout(wide=True, private=private))
    assert read_wide(path, Layout(wide=True, id_column="Timestamp", private=private)).column_ids == ["a", "b"]


@pytest.mark.parametrize("name", ["id", "PatientID", "sample_no"])
@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("index", [True, False])
def test_a_column_named_as_an_id_is_not_data(write, name, position, index):
    frame = pd.DataFrame(VALUES, columns=list("abc"))
    frame.insert(position, name, SHUFFLED // 2)
    grid = read_matrix(write(frame.to_csv(index=index)), Layout())
    np.testing.assert_array_equal(grid.values, VALUES)
    assert grid.row_ids == list(map(str, SHUFFLED // 2))


@pytest.mark.parametrize(
    ("position", "ids"),
    [(0, SHUFFLED // 2 + 70_000), (0, np.arange(30) // 2), (0, SHUFFLED), (0, SHUFFLED * 7 + 1000.0)],
)
def test_a_column_that_looks_like_ids_needs_the_flag(write, position, ids):
    frame = pd.DataFrame(VALUES)
    frame.insert(position, "", ids)
    path = write(frame.to_csv(index=False, header=False))
    with pytest.raises(ValueError, match=f"--id-column {position + 1}"):
        read_matrix(path, Layout())
    np.testing.assert_array_equal(read_matrix(path, Layout(id_column=str(position + 1))).values, VALUES)


@pytest.mark.parametrize("names", [[0, 1], [400.5, 401, 401.5], [4000, 3998, 3990]])
def test_a_header_of_numbers_needs_the_flag(write, names):
    values = VALUES[:, : len(names)]
    path = write(pd.DataFrame(values, columns=names).to_csv(index=False))
    with pytest.raises(ValueError, match="--header"):
        read_matrix(path, Layout(private=True))
    np.testing.assert_array_equal(read_matrix(path, Layout(header=True)).values, values)


def test_a_matrix_from_r_keeps_its_names(write):
    text = pd.DataFrame(VALUES, [f"g{n}" for n in range(30)], list("abc")).to_csv(sep="\t", index_label=False)
    grid = read_matrix(write(text), Layout())
    np.testing.assert_array_equal(grid.values, VALUES)
    assert (grid.row_ids[0], grid.column_ids) == ("g0", list("abc"))
