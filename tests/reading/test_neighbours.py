"""One more record may stop a private run. Otherwise the parsed tables differ by that record alone."""

import random
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest

from npm_toolkit.reading.declared import Schema, read_declared
from npm_toolkit.reading.edge_lists import read_edges
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.long import read_events, read_long
from npm_toolkit.reading.matrices import read_matrix
from npm_toolkit.reading.wide import read_wide

ODD_CELLS = [
    *["", "", "1", "2", "3", "2.5", "2,5", "1.250", "1,250", "NA", "true", "2024-01-02", "1400000000"],
    *["ann", "refused", "user", "item", "rating", "id", "a", "b", "Total", "# x", "#x", "%", "x;y", "x y"],
    *['"', '"open', 'shut"', '"a\nb"', '"2,5"'],
]
PRIVATE = Layout(private=True)
NODES = pd.Index(["ann", "refused", *map(str, range(9))])


def long(path, layout):
    frame, roles = read_long(path, layout)
    return roles.names, frame.to_numpy()


def events(path, layout):
    frame, roles = read_events(path, layout)
    return roles.names, frame.to_numpy()


def wide(path, layout):
    grid = read_wide(path, replace(layout, wide=True))
    return (grid.row_key, grid.column_ids, grid.values.shape[1]), grid.values


def matrix(path, layout):
    found = read_matrix(path, layout)
    return (found.column_ids, found.row_ids, found.values.shape[1]), found.values


def declared(path, layout):
    frame = read_declared(path, layout, Schema({"a": (0, 9)}, {"b": [1, 2, "ann"]}, "mean"), by_row=True)
    return list(frame), frame.to_numpy()


def edges(path, layout):
    return None, np.argwhere(np.triu(read_edges(path, layout, [NODES]).values.toarray()))


# A reader, its flags, the header and a record.
KINDS = [
    (long, {}, "user,item,rating", "u{0},i{1},{2}.125"),
    (long, {"columns": ("1", "2", "3")}, None, "u{0},i{1},{2}"),
    (events, {}, "user,item", 'u{0},"i\n{1}"'),
    (events, {"columns": ("2", "1")}, None, "{0},{1}"),
    (wide, {}, "user,a,b,empty", "u{0},{1},{2},"),
    (wide, {"header": False}, None, "{1},{2},"),
    (matrix, {}, "a,b,index", "{1}.142,{2}.500,{0}"),
    (matrix, {}, "a,b,", "{1},{2},"),
    (matrix, {"header": False}, None, "{1},{2},{1}.5"),
    (declared, {}, "a,b,note", "{2}.142,{1},x"),
    (edges, {}, None, "{1},{2}"),
]


def parsed(path, lines, read, layout):
    path.unlink(missing_ok=True)  # Some file systems flush a file that is overwritten.
    path.write_text("".join(f"{line}\n" for line in lines))
    names, rows = read(path, layout)
    return names, Counter(map(str, rows.tolist()))


@pytest.mark.parametrize(("read", "flags", "header", "record"), KINDS)
def test_one_record_stops_the_run_or_is_the_only_change(tmp_path, read, flags, header, record):
    rng, n_compared = random.Random(0), 0
    layout = replace(PRIVATE, **flags)
    for separator in ",", "\t":
        top = [header.replace(",", separator)] if header else []
        body = [record.replace(",", separator).format(n, rng.randint(1, 3), 8 - n % 4) for n in range(6)]
        names, rows = parsed(tmp_path / "t.csv", top + body, read, layout)
        for _ in range(60):
            cells = record.format(7, 2, 3).split(",") + rng.choice([[], [], [], [""], ["4"]])
            for position in rng.sample(range(len(cells)), rng.choice([1, 1, len(cells)])):
                cells[position] = rng.choice(ODD_CELLS)
            lines = top + body
            lines.insert(rng.choice([len(top), len(top), 3, len(lines)]), separator.join(cells))
            try:
                other_names, other_rows = parsed(tmp_path / "t.csv", lines, read, layout)
            except ValueError:
                continue
            n_compared += 1
            assert other_names == names, lines
            assert not rows - other_rows and (other_rows - rows).total() <= 1, lines
    assert n_compared >= 5


def test_a_quote_does_not_swallow_the_records_below(tmp_path):
    (path := tmp_path / "r.csv").write_text('user,item,rating,note\nann,a,1,\nbo,b,2,12"\n')
    with pytest.raises(ValueError, match=r"line 3.*--quotes none"):
        read_long(path, PRIVATE)


def test_a_record_cannot_add_a_column_to_json_lines_or_a_sheet(tmp_path):
    (path := tmp_path / "x.jsonl").write_text('{"a": 1, "b": 2}\n{"a": 1, "b": 2, "secret": 3}\n')
    with pytest.raises(ValueError, match="different keys"):
        read_wide(path, replace(PRIVATE, wide=True))
    pd.DataFrame([[1, 2, None], [1, 2, 3]]).to_excel(path := tmp_path / "x.xlsx", header=False, index=False)
    with pytest.raises(ValueError, match="Name each in a header"):
        read_wide(path, replace(PRIVATE, wide=True, header=False))


def test_row_ids_are_published_only_from_the_flag(tmp_path):
    (path := tmp_path / "x.csv").write_text("patient_id,a,timestamp,b\nann,1,7,2\nbo,3,8,4\n")
    found = read_matrix(path, PRIVATE)
    assert (found.row_ids, found.column_ids) == (None, ["a", "b"])
    assert read_matrix(path, replace(PRIVATE, id_column="patient_id")).row_ids == ["ann", "bo"]


def test_a_column_given_by_position_is_named_by_position(tmp_path):
    (path := tmp_path / "r.csv").write_text("p@x.org,rare film,unrated\nann,Heat,3\n")
    assert read_long(path, replace(PRIVATE, columns=("1", "2", "3")))[1].names[0] == "column 1"


def outcome(path, text, read, layout=PRIVATE):
    """Return the names and the records, or None if the run stops."""
    try:
        return parsed(path, text.splitlines(), read, layout)
    except ValueError:
        return None


@pytest.mark.parametrize(
    ("read", "flags", "top", "record"),
    [
        *KINDS,
        (matrix, {}, ",age,pay", "p{0},{1}.5,{2}"),
        (matrix, {}, "Survey of 2020\nname,age,pay", "p{0},{1}.5,{2}"),
        (matrix, {}, "# age,pay,tax", "{1}.5,{2},{1}"),
        (matrix, {"header": True}, "# age,pay,tax", "{1}.5,{2},{1}"),
        (matrix, {"skip_columns": ("1",)}, "name,age,pay,", "p{0},{1}.5,{2}"),
        (matrix, {"skip_columns": ("1",)}, "name,age,pay", "p{0},{1}.5,{2},,"),
        (matrix, {}, "age\tpay", "p{0}\t{1}.5\t{2}"),
        (matrix, {"skip_columns": ("1",)}, "age\tpay", "{1}.5\t{2}"),
        (wide, {}, ",a,b", "p{0},{1},{2}"),
        (wide, {}, ",a,b", ",{1},{2}"),
        (events, {"columns": ("1", "2"), "header": False}, None, "u{0};i{1};4,5"),
    ],
)
@pytest.mark.parametrize("n_records", range(4))
def test_a_record_changes_nothing_else_in_a_tiny_file(tmp_path, read, flags, top, record, n_records):
    layout, path = replace(PRIVATE, **flags), tmp_path / "t.csv"
    head, body = [top] if top else [], [record.format(n, 3 - n % 2, 4) for n in range(n_records)]
    before = outcome(path, "\n".join(head + body), read, layout)
    odd = [
        "ID,34,52000",
        "bob;HIV,34,52000",
        "id;x;y",
        "id,w,x,y,z",
        "x,y",
        "7\t8\t9",
        ",1,2",
        "ann,1,2",
        "x y",
        "x,y,z,",
        "id,34,52000,,",
    ]
    for line, at in product(odd, range(n_records + 1)):
        after = outcome(path, "\n".join([*head, *body[:at], line, *body[at:]]), read, layout)
        if before and after:
            assert after[0] == before[0], (line, at)
            assert not before[1] - after[1] and (after[1] - before[1]).total() <= 1, (line, at)


@pytest.mark.parametrize(
    "text",
    [
        "Survey of 2020\nname,a,b\nann,1,2\nbo,3,4",
        "Survey,,\n,,\nid,a,b\nann,1,2\nbo,3,4",
        "Survey of 2020\n\na;b\n1;2,0\n3;4",
        '"a" "b"\n"1" 1 2\n"2" 3 4',
        "a\tb\nann\t1\t2\nbo\t3\t4",
        ",a,b\n0,1,2\n1,3,4",
        "# a,b\n1,2\n3,4",
        "a,b\n1,2,\n3,4,",
    ],
)
def test_ordinary_files_need_no_flag(tmp_path, text):
    (path := tmp_path / "t.csv").write_text(text)
    found = read_matrix(path, PRIVATE, by_row=True)
    assert (found.column_ids, found.values.tolist()) == (["a", "b"], [[1, 2], [3, 4]])


def test_row_names_are_not_put_to_a_vote(tmp_path):
    (path := tmp_path / "r.tsv").write_text("user\titem\trating\tnote\n1\t90\t5\t4\tok\n2\t91\t6\t3\t\n")
    with pytest.raises(ValueError, match=r"--row-names.*--no-row-names"):
        read_long(path, PRIVATE)
    assert long(path, replace(PRIVATE, row_names=True))[1].tolist() == [["90", "5", 4], ["91", "6", 3]]


@pytest.mark.parametrize("name", ["patient_id", "patient", "member", "customer", "reviewer", "rater"])
def test_people_who_repeat_stop_a_run_from_any_column(tmp_path, name):
    (path := tmp_path / "t.csv").write_text(f"record_id,a,{name},b\nr1,1,7,2\nr2,3,7,4\n")
    with pytest.raises(ValueError, match=f"--id-column {name}"):
        wide(path, PRIVATE)
    with pytest.raises(ValueError, match=f"--person-column '{name}'"):
        read_matrix(path, PRIVATE, by_row=True)
    assert (name in read_matrix(path, PRIVATE, person="none", by_row=True).column_ids) == (name == "patient")


@pytest.mark.parametrize("n_records", range(4))
def test_a_record_cannot_move_the_columns_of_a_sheet(tmp_path, n_records):
    rows = [[None, "secret", "a", "b"], *([None, 0.5, n + 0.5, 2] for n in range(n_records))]
    layout, path = replace(PRIVATE, skip_columns=("1",)), tmp_path / "x.xlsx"
    pd.DataFrame(rows).to_excel(path, header=False, index=False)
    assert read_matrix(path, layout).column_ids == ["a", "b"]
    pd.DataFrame([*rows, ["x", 1, 1, 2]]).to_excel(path, header=False, index=False)
    with pytest.raises(ValueError, match="Name each in a header"):
        read_matrix(path, layout)


def test_a_file_cannot_move_the_columns_of_a_folder(tmp_path):
    pd.DataFrame({"a": [0.5], "b": [1.5]}).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"b": [2.5], "a": [3.5]}).to_parquet(tmp_path / "0.parquet")
    with pytest.raises(ValueError, match="their order"):
        read_matrix(tmp_path, PRIVATE)


@pytest.mark.parametrize("mark", ["-9.0", "-9,0"])
@pytest.mark.parametrize("more", ["", "c;x;3,5\n", "c;x;3.5\n"])
def test_a_missing_mark_does_not_follow_the_decimal_mark(tmp_path, mark, more):
    (path := tmp_path / "r.csv").write_text(f"user;item;rating\na;x;-9\nb;x;3\n{more}")
    assert long(path, replace(PRIVATE, missing=(mark,)))[1][0].tolist() == ["b", "x", 3]


def test_one_line_cannot_give_json_events_a_count(tmp_path):
    (path := tmp_path / "e.jsonl").write_text('{"user":"a","item":"x"}\n{"user":"b","item":"x","count":1}\n')
    layout = replace(PRIVATE, missing=("NA",))
    with pytest.raises(ValueError, match="--columns"):
        read_events(path, layout)
    assert len(read_events(path, replace(layout, columns=("user", "item")))[0]) == 2


def test_json_keys_are_matched_to_the_declared_names_line_by_line(tmp_path, caplog):
    (path := tmp_path / "t.jsonl").write_text('{"A": 1, "B": "ann"}\n{"b": 2, " a": 3, "B": 1}\n{"c": 4}\n')
    assert str(declared(path, PRIVATE)[1].tolist()) == "[[1.0, 'ann'], [3.0, 2], [nan, nan]]"
    path.write_text('{"a": 1}\n')
    assert str(declared(path, PRIVATE)[1].tolist()) == "[[1.0, nan]]"
    assert 'has the key "b"' in caplog.text
    path.write_text('{"Who": "u", "what": "x"}\n{"WHAT": "y", "who": "v"}\n')
    assert events(path, replace(PRIVATE, columns=("who", "what")))[1].tolist() == [["u", "x"], ["v", "y"]]


@pytest.mark.parametrize(
    ("separator", "cell", "other"),
    [
        (";", "3.634", "0,500"),
        (";", "3.634", "1.000.000"),
        ("\t", "3,634", "2.5"),
        ("\t", "3,634", "1,250.5"),
    ],
)
def test_other_cells_never_make_a_mark_a_thousands_separator(tmp_path, separator, cell, other):
    (path := tmp_path / "t.csv").write_text(f"a{separator}b\n{cell}{separator}{other}\n")
    with pytest.raises(ValueError, match=f'"{cell}" on line 2 could be.*--decimal'):
        matrix(path, PRIVATE)
    assert matrix(path, Layout())[1][0, 0] == 3634


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("n_proofs", [0, 1, 2, 150])
def test_no_rows_prove_the_decimal_mark_in_a_private_run(tmp_path, mark, n_proofs):
    doubtful, proof = f"3{mark}634;1\n", f"0{mark}5;2{mark}5\n"
    assert outcome(tmp_path / "t.csv", "a;b\n" + doubtful * 150 + proof * n_proofs, matrix) is None


@pytest.mark.parametrize("more", ["", "0,5\t1\n"])
def test_points_between_thousands_need_no_comma_in_another_row(tmp_path, more):
    (path := tmp_path / "t.tsv").write_text(f"a\tb\n1.000.000\t2\n{more}")
    assert matrix(path, PRIVATE)[1][0].tolist() == [1e6, 2]


@pytest.mark.parametrize("separator", ", ")
@pytest.mark.parametrize("cell", [r'"6\" tall"', r"6\"", r'"a\\"'])
def test_an_escaped_quote_hides_no_comment(tmp_path, separator, cell):
    lines = ["user,item", f"{cell},x", "#u,y", '"v",z', '"w",z']
    (path := tmp_path / "t.csv").write_text("\n".join(lines).replace(",", separator))
    layout = replace(PRIVATE, quotes="backslash", comments="#")
    assert events(path, layout)[1][:, 1].tolist() == ["x", "z", "z"]


def test_a_title_of_any_shape_may_stand_above_declared_names(tmp_path):
    (path := tmp_path / "t.csv").write_text("Survey, wave 2\na,b,c,d\n1,2,3,4\n")
    assert declared(path, PRIVATE)[1].tolist() == [[1, 2]]
