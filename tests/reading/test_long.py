import gzip
import logging
import zipfile
from types import SimpleNamespace

import openpyxl
import pandas as pd
import pytest

from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.long import read_id_list, read_long, read_pairs

RECORDS = [("007", "Amélie", 4.5), ("7", "Heat", 3.0), ("Zoë", "Amélie", 1.0), ("007", "Heat", 2.5)]
BODY = "007,Amélie,4.5\n7,Heat,3\nZoë,Amélie,1\n007,Heat,2.5\n"
CLEAN = "user,item,rating\n" + BODY


@pytest.fixture
def write(tmp_path):
    def write(content, name="ratings.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def records(path, **flags):
    return list(read_long(path, Layout(**flags))[0].itertuples(index=False, name=None))


def each_line(template):
    return "".join(template.format(*line.split(",")) + "\n" for line in CLEAN.splitlines())


SPELLINGS = {
    "clean": CLEAN,
    "no header": BODY,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned spaces": each_line("  {:8} {:8} {}"),
    "double colons and a timestamp": BODY.replace("\n", ",978300760\n").replace(",", "::"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas, no header": BODY.replace(",", ";").replace(".", ","),
    "quoted decimal commas": each_line('{},{},"{}"').replace(".", ","),
    "all quoted": each_line('"{}", "{}", "{}"'),
    "other names": "Customer ID,MOVIE_ID,Stars\n" + BODY,
    "unknown names": "wer,was,Note\n" + BODY,
    "names of several words": each_line("{1},{2},{0}").replace(
        "item,rating,user", "track_id,overall,listener_user_id"
    ),
    "typed names": each_line("{1},{0},{2}").replace(
        "item,user,rating", "item_id:token,user_id:token,rating:float"
    ),
    "one known name, out of order": each_line("{1},{0},{2}").replace("item,user,rating", "was,user,Note"),
    "another order": each_line("{2},{0},{1}"),
    "extra and empty columns": each_line(",{},,{},x,{},,"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2).replace("1\n", "1\r").rstrip(),
    "blank rows": "\n" + CLEAN.replace("3\n", "3\n\n  \n,,\n") + ",,\n",
    "title": "Survey results\n\n" + CLEAN,
    "padded title and details": "Survey,,\nExported,2024-01-31,\n,,\n" + CLEAN,
    "comments": "# made by hand, twice\n# user item rating\n" + BODY,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "separate accents": CLEAN.replace("é", "e\u0301", 1),
    "exponents": CLEAN.replace("4.5", "+4.5E+00").replace("2.5", "25e-1"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_clean_result(write, name):
    assert records(write(SPELLINGS[name])) == RECORDS


@pytest.mark.parametrize("first", ["Critic,Beer,4", "bo,Up,n/a"])
def test_a_first_record_is_not_taken_for_names(write, first):
    _, roles = read_long(write(f"{first}\n{BODY}"), Layout(missing=("n/a",)))
    assert roles.names == ("column 1", "column 2", "column 3")


def test_containers_give_the_clean_result(write, tmp_path):
    frame = pd.DataFrame(RECORDS, columns=["user", "item", "rating"])
    frame.astype({"item": "category"}).assign(seen=pd.Timestamp(0)).to_parquet(tmp_path / "r.parquet")
    frame.to_excel(tmp_path / "r.xlsx", index=False, startrow=2, startcol=1)
    with zipfile.ZipFile(tmp_path / "r.zip", "w") as archive:
        archive.writestr("ratings.csv", CLEAN)
    write(gzip.compress(CLEAN.encode()), "r.csv.GZ")
    for name in ("r.parquet", "r.xlsx", "r.zip", "r.csv.GZ"):
        assert records(tmp_path / name) == RECORDS


@pytest.mark.parametrize(
    ("content", "message", "flags"),
    [
        (CLEAN.encode("cp1252"), "line 2.*--encoding", {"encoding": "cp1252"}),
        (CLEAN + "bo,Up,n/a\n", 'line 6.*"n/a".*--missing n/a', {"missing": ("n/a",)}),
        ("bo,Up,n/a\n" + BODY, "line 1.*--missing", {"missing": ("n/a",)}),
        (CLEAN + "\nbo,Up,\n", 'line 7.*--missing ""', {"missing": ("",)}),
        (each_line("{},{},{},1").replace("user,item,rating,1", "a,b,c,d"), "--columns", {"columns": "abc"}),
        (BODY.replace(",Amélie,", ",Amélie,99,").replace("t,", "t,98,"), "--columns", {"columns": "124"}),
        ("exported,today\n" + BODY, "line 1.*--skip-lines", {"skip_lines": 1}),
    ],
)
def test_an_error_names_the_flag_that_settles_it(write, content, message, flags):
    with pytest.raises(ValueError, match=message):
        records(write(content))
    assert records(write(content), **flags) == RECORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "bo,Up,3,5\n", "line 6 has 4 cells"),
        (CLEAN + "bo,4\n", "line 6 has 2 cells"),
        ("user,item,rating\n1,2,3,5\n1,3,4,5\n", "line 2 has 4 cells"),
        (CLEAN + ",Up,3\n", "line 6: the user is empty"),
        (CLEAN + "bo,Up,1e999\n", "line 6"),
        (CLEAN + 'bo,"Up,3\nbo,Heat,1\n', "line 6: a quoted cell"),
        (CLEAN + 'bo,"Up,\nagain",3\nbo,Heat,x\n', "line 8"),
        (CLEAN.replace(",", ";") + "bo;Up;3,5\n", "line 6.*--decimal"),
        ("user,item,timestamp\n1,2,978300760\n", "--columns"),
        ("user,Heat,Up\nann,2.5,3\nbo,1,4\n", "--wide"),
        ("user,Heat,Up\nann,2,3\nbo,1,4\n", "--wide"),
        ("user,item,rating\n", "no data"),
        ("", "empty"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(write, content, message):
    with pytest.raises(ValueError, match=message):
        records(write(content))


@pytest.mark.parametrize("name", ["r.gz", "r.zip", "r.xlsx", "r.parquet"])
def test_a_damaged_container_is_named(write, name):
    with pytest.raises(ValueError, match="damaged"):
        records(write(CLEAN, name))


@pytest.mark.parametrize(("cell", "with_point", "with_comma"), [("1,250", 1250, 1.25), ("1.250", 1.25, 1250)])
def test_a_mark_before_three_digits_needs_the_flag(write, cell, with_point, with_comma):
    path = write(f"user;item;rating\na;b;{cell}\na;c;7\n")
    with pytest.raises(ValueError, match=r"line 2.*--decimal"):
        records(path)
    assert records(path, decimal=".")[0][2] == with_point
    assert records(path, decimal=",")[0][2] == with_comma


def test_a_file_too_large_for_memory_is_refused(write, monkeypatch):
    monkeypatch.setattr("npm_toolkit.data.limits.SMALL_BYTES", 10)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100, total=100))
    with pytest.raises(MemoryError, match="GB"):
        records(write(CLEAN))


def test_a_late_fraction_is_not_rounded(write):
    assert records(write("1,2,3\n" * 50_000 + "1,3,3.5\n"))[-1] == ("1", "3", 3.5)


def test_a_workbook_is_read_exactly_and_its_errors_are_reported(tmp_path):
    book = openpyxl.Workbook()
    for row in [("user", "item", "rating"), ("007", 12, 0.123456789012345), ("b", 12, 1e-12)]:
        book.active.append(row)
    other = book.create_sheet("broken")
    other.append(("a", "b", 1))
    other.append(("a", "c", "#DIV/0!"))
    book.save(path := tmp_path / "r.xlsx")
    assert records(path, sheet="Sheet") == [("007", "12", 0.123456789012345), ("b", "12", 1e-12)]
    with pytest.raises(ValueError, match="--sheet"):
        records(path)
    with pytest.raises(ValueError, match="line 2"):
        records(path, sheet="broken")


def test_the_log_says_how_the_file_was_read(write, caplog):
    with caplog.at_level(logging.INFO):
        records(write("Survey\n" + CLEAN + "\nbo,Up,99.0\n"), missing=("99",))
    for part in ("up to 1 skipped", "header on line 2", "1 rows skipped", "4 ratings"):
        assert part in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "ann,Heat\nbo,Up\n",
        "item,user\nHeat,ann\nUp,bo\n",
        "track_id,listener_id\nHeat,ann\nUp,bo\n",
        "ann,Heat,3\nbo,Up,4\n",
    ],
)
def test_pairs(write, content):
    assert read_pairs(write(content), Layout()).to_numpy().tolist() == [["ann", "Heat"], ["bo", "Up"]]


@pytest.mark.parametrize(
    "content", ["Big Fish\nLa Haine\n007\n", "year,Item\n1,Big Fish\n2,La Haine\n3,007\n4,007\n"]
)
def test_id_lists(write, content):
    assert list(read_id_list(write(content), "item", None).categories) == ["Big Fish", "La Haine", "007"]


@pytest.mark.parametrize("time", ["", " 1400000000"])
def test_konect_comments_as_wide_as_a_row_are_skipped(write, time):
    path = write(f"% bip weighted\n% 2 2 2\n1 1 5{time}\n2 2 3{time}\n", "out.ratings")
    assert records(path) == [("1", "1", 5), ("2", "2", 3)]
