"""One odd record, anywhere in a file, may stop a command. It never changes how another record is read."""

import csv
import gzip
import io
import json
import os
import tempfile
import warnings
from collections import Counter
from contextlib import chdir
from dataclasses import fields, replace
from pathlib import Path
from unittest.mock import DEFAULT, patch

import dask
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from npm_toolkit.audit.tape import Tape
from npm_toolkit.cli import main
from npm_toolkit.data.ratings import user_blocks
from npm_toolkit.privacy import rows
from npm_toolkit.privacy.handle import Handle
from npm_toolkit.reading import delimited as text_reader
from npm_toolkit.reading import outline, sources, table
from npm_toolkit.reading.layout import Layout

RNG = np.random.default_rng(0)
N = 24
N_TRIES = int(os.environ.get("NEIGHBOURING_FILES", "1"))
MEASURES = [[f"{value:.3f}" for value in row] for row in RNG.uniform(1, 5, (N, 3))]
SURVEY = [[age, pay, "north" if at % 3 else "7"] for at, (age, pay, _) in enumerate(MEASURES)]
RATINGS = [[f"u{at // 3}", f"i{at % 4}", str(1 + at % 5)] for at in range(N)]
WIDE = [[f"u{at}", str(1 + at % 5), ""] for at in range(N)]
SCHEMA = '[bounds]\nage = [0, 9]\npay = [0, 9]\n[categories]\nregion = ["north", 7]\n'
FLAG_SCHEMA = '[bounds]\nage = [0, 9]\n[categories]\nrare = ["yes"]\n'
RATED = "--rating-range 1 5 --rank 0 --model out/model.npz"
# A command, its header if it has one, and its records.
JOBS = {
    "svd": ("svd -k 1 --max-norm 9 --out out", ["x", "y", "z"], MEASURES),
    "svd, no header": ("svd --no-header -k 1 --max-norm 9 --out out", None, MEASURES),
    "pca": ("pca -k 1 --schema s.toml --missing -99 --out out", ["age", "pay", "region"], SURVEY),
    "ratings": (f"complete --items items.txt {RATED}", ["user", "item", "rating"], RATINGS),
    "ratings, no header": (f"complete --items items.txt --columns 1,2,3 {RATED}", None, RATINGS),
    "events": ("complete --implicit --items items.txt --model out/model.npz", ["user", "item", "n"], RATINGS),
    "wide": (f"complete --wide --id-column user {RATED}", ["user", "A", "B"], WIDE),
}
ODD_CELLS = ["", "NA", "2", "2.5", "2,5", "1,250", "7.0", "007", "-99", "1e3", "TRUE", "refused", "p@x.org"]
ODD_CELLS += ["2020-01-01", "#", "user", "age", "a;b;c", "a\tb", 'say "no"', "two\nlines", str(2**53 + 1)]
ODD_RECORDS = [["p@x.org", "refused", "unrated"], ["2", "2,5", ""]]


def delimited(separator, opener=open):
    def write(path, header, records):
        text = io.StringIO()
        csv.writer(text, delimiter=separator).writerows([header, *records] if header else records)
        with opener(path, "wb") as file:
            file.write(text.getvalue().encode())

    return write


def typed(cell):
    """As a program that knows types would store the cell."""
    for kind in int, float:
        try:
            return kind(cell)
        except ValueError:
            pass
    return cell or None


def workbook(path, header, records):
    book = openpyxl.Workbook()
    for record in [header, *records] if header else records:
        book.active.append(list(map(typed, record)))
    book.save(path)


def json_lines(path, header, records):
    objects = (dict(zip(header, map(typed, record), strict=True)) for record in records)
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in objects))


def parquet(path, header, records):
    """One word makes a whole column text, and one fraction makes it floats."""

    def column(cells):
        try:
            return pa.array(map(typed, cells))
        except pa.ArrowException:
            return pa.array(cell or None for cell in cells)

    pq.write_table(pa.table(list(map(column, zip(*records, strict=True))), header), path)


FORMATS = {
    "t.csv": delimited(","),
    "t.tsv": delimited("\t"),
    "t.txt.gz": delimited("|", gzip.open),
    "t.xlsx": workbook,
    "t.jsonl": json_lines,
    "t.parquet": parquet,
}
SETTINGS = [
    (job, name, False)
    for job, (_, header, _) in JOBS.items()
    for name in FORMATS
    if header or name in ("t.csv", "t.tsv")
]
SETTINGS += [(job, name, True) for job in ("svd", "pca", "ratings") for name in ("t.csv", "t.parquet")]


def run(line, name, save, replay=(), on_dask=False):
    """Return what a command published, the records that it parsed and its noise, or None if it stopped."""
    tape, parsed = Tape(0, replay), Counter()
    bind, open_rows, by_user = Handle.__init__, rows.open_rows, user_blocks.by_user

    def bind_to_tape(self, unit, parameters, *args, **options):
        bind(self, unit, replace(parameters, seed=tape), *args, **options)

    def watch_rows(*args, **options):
        found = open_rows(*args, **options)
        cells = replace(found, allows_missing=False).stack(lambda block: block.dense())
        parsed.update(map(str, cells.tolist()))
        return found

    def watch_users(*args):
        blocks = by_user(*args)
        for block in blocks.collect(lambda block: block):
            users, items = block.user_ids.text[block.users], block.item_ids.text[block.items]
            for user in set(users):
                own = users == user
                parsed[str((user, sorted(zip(items[own], block.values[own], strict=True))))] += 1
        return blocks

    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        warnings.catch_warnings(action="ignore"),
        patch.object(Handle, "__init__", bind_to_tape),
        patch.object(rows, "open_rows", watch_rows),
        patch.object(user_blocks, "by_user", watch_users),
        patch("distributed.Client"),
        patch.multiple(
            "npm_toolkit.plots", scree=DEFAULT, loadings=DEFAULT, save=lambda _, path: path.touch()
        ),
        dask.config.set(scheduler="synchronous"),
    ):
        Path("s.toml").write_text(SCHEMA)
        Path("flag.toml").write_text(FLAG_SCHEMA)
        Path("items.txt").write_text("i0\ni1\ni2\ni3\n")
        Path("out").mkdir()
        save(name)
        scheduler = ["--scheduler", "mock"] if on_dask else []
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), name, "--epsilon", "1", "--delta", "1e-6", "--seed", "0", *scheduler])
        if stop.value.code:
            assert not any(Path("out").iterdir())
            return None
        files = {path.name: path.read_bytes() for path in Path("out").iterdir() if path.suffix != ".png"}
    if "receipt.json" in files:
        files["receipt.json"] = json.loads(files["receipt.json"]) | {"date": None}
    return files, parsed, tape.draws


def search(line, name, write, records, added, on_dask=False):
    """Return the first of the added records that changed what was published, or how another was read."""
    first = run(line, name, lambda path: write(path, records), on_dask=on_dask)
    assert first, "The file itself stops the run."
    published, parsed, draws = first
    for record, place in added:
        more = [*records[:place], record, *records[place:]]
        after = run(line, name, lambda path, more=more: write(path, more), draws, on_dask)
        if after and (after[0] != published or parsed - after[1] or (after[1] - parsed).total() > 1):
            return record, place
    return None


@pytest.mark.parametrize(("job", "name", "on_dask"), SETTINGS)
def test_one_more_record_stops_the_run_or_changes_nothing_else(job, name, on_dask):
    line, header, records = JOBS[job]
    rng = np.random.default_rng(SETTINGS.index((job, name, on_dask)))
    added = [(record, 0) for record in ODD_RECORDS]
    for _ in range(N_TRIES):
        cells = np.where(rng.random(3) < 0.5, rng.choice(ODD_CELLS, 3), rng.choice(["2", "4.125"], 3))
        added.append((cells.tolist(), rng.choice([0, 1, N // 2, N])))
    found = search(line, name, lambda path, some: FORMATS[name](path, header, some), records, added, on_dask)
    assert found is None


SVD = "svd -k 1 --max-norm 99999 --out out"
PCA = "pca -k 1 --schema flag.toml --out out"
EVENTS = "complete --implicit --items items.txt --model out/model.npz"
# A command, the file's name, its top, the form of a record, and a line that is likely to upset the others.
TEXTS = {
    "decimal mark": (SVD, "t.csv", "x;y", "{1}.63;{2}.12\n1.5;2", "0,500;1.000"),
    "thousands": (SVD, "t.tsv", "x\ty", "{1}.634\t{2}.125", "0,500\t1.000.000"),
    "header and a comma": (SVD, "t.csv", "name,x,y,", "u{0},{1},{2}", "user,34,52000"),
    "JSON, declared": (PCA, "t.jsonl", "", '{{"age": {1}, "Rare": "yes"}}', '{"age": 1, "rare": "no"}'),
    "JSON, no holder": (PCA, "t.jsonl", "", '{{"age": {1}}}', '{"rare": "yes", "AGE": 1}'),
    "JSON matrix": (SVD, "t.jsonl", "", '{{"x": {1}, "y": {2}}}', '{"y": 1, "x": 2}'),
    "JSON events": (
        EVENTS,
        "t.jsonl",
        "",
        '{{"user": {0}, "item": "i{1}"}}',
        '{"user": "p", "item": "i1", "n": 0}',
    ),
    "JSON, --columns": (
        f"{EVENTS} --columns who,what",
        "t.jsonl",
        "",
        '{{"Who": {0}, "what": "i{1}"}}',
        '{"x": 1, "What": "i1", "who": "p"}',
    ),
    "encoding": (f"{SVD} --encoding cp1252", "t.csv", "x,é", "{1},{2}", "\ufeff1,2"),
    "separator": (f"{SVD} --separator space", "t.csv", "x y", "{1}  {2}", '"1" "2,5"'),
    "decimal": (f"{SVD} --decimal ,", "t.csv", "x;y", "{1},634;{2}.125", "0,5;1.000"),
    "sheet": (f"{SVD} --sheet Sheet", "t.xlsx", "x,y", "{1}.5,{2}", "1,2,3"),
    "skip lines": (f"{SVD} --skip-lines 1", "t.csv", "Survey,2020\nx,y", "{1},{2}", "id,7"),
    "header": (f"{SVD} --header", "t.csv", "# x,y", "{1},{2}", "7,8,"),
    "no header": (f"{SVD} --no-header", "t.csv", "", "{1}.5,{2}", "1;2,5"),
    "header rows": (f"{SVD} --header-rows 3", "t.csv", 'x,y\n"How\nold?",Why?\nq1,q2', "{1},{2}", "id,7"),
    "missing": (f"{PCA} --missing mean --missing -9", "t.csv", "age,rare", "{1},yes\n-9,no", '"-9,0",-9'),
    "columns": (f"{EVENTS} --columns 2,1 --header", "t.csv", "a,b", "i{1},u{0}", "item,user"),
    "wide": (f"complete --wide {RATED}", "t.csv", "user,A,B", "u{0},{1},", "p,1,2"),
    "id column": (f"{SVD} --id-column who", "t.csv", "x,who,y", "{1},u{0},{2}", "7,who,8"),
    "skip columns": (f"{SVD} --skip-columns 1", "t.csv", "who,x,y", "u{0},{1},{2}", "id,7,8"),
    "quotes": (f"{PCA} --quotes none", "t.csv", "age,rare", '{1},"yes"\n{2},yes', '1,6"'),
    "escapes": (
        f"{PCA} --quotes backslash --comments #",
        "t.csv",
        "rare,age",
        '"yes",{1}\n#no,{2}',
        r'"6\" tall",1',
    ),
    "comments": (f"{PCA} --comments none", "t.csv", "rare,age", "#no,{1}\nyes,{2}", "# a,1"),
    "row names": (f"{SVD} --row-names", "t.csv", "x,y", "u{0},{1},{2}", ",7,8"),
    "no row names": (f"{SVD} --no-row-names", "t.tsv", "x\ty", "{1}\t{2}\t", "7\t8\t9"),
}
ODD_KEYS = ["age", "Age", " age", "rare", "RARE", "x", "y", "user", "User", "who", "item", "what", "1", ""]


def search_text(kind, n_tries):
    line, name, top, form, likely = TEXTS[kind]
    records = [form.format(at, 1 + at % 3, 5 - at % 4) for at in range(N)]

    def write(path, some):
        lines = [top, *some] if top else some
        if name == "t.xlsx":
            return workbook(path, None, [each.split(",") for each in lines])
        encoding = "cp1252" if "--encoding" in line else "utf-8"
        return Path(path).write_bytes("\n".join(lines).encode(encoding, "replace"))

    rng = np.random.default_rng(list(TEXTS).index(kind))
    added = [(likely, 0)]
    for _ in range(n_tries):
        if name == "t.jsonl":
            record = json.loads(form.format(N, 2, 3))
            record[rng.choice(ODD_KEYS)] = typed(rng.choice(["", "NA", "2,5", "1,250", "-99", "yes"]))
            odd = json.dumps({key: record[key] for key in rng.permutation(list(record))[rng.integers(2) :]})
        else:
            separator = next(mark for mark in ";\t, " if mark in form)
            cells = form.splitlines()[0].format("p", 2, 3).split(separator)
            cells[rng.integers(len(cells))] = rng.choice(ODD_CELLS)
            odd = separator.join(cells).replace("\n", " ")
        added.append((odd, rng.choice([0, 1, N // 2, N])))
    return search(line, name, write, records, added)


@pytest.mark.parametrize("kind", TEXTS)
def test_no_flag_or_key_lets_a_record_change_the_others(kind):
    assert search_text(kind, N_TRIES) is None


def test_the_search_covers_each_flag():
    used = {word for line, *_ in TEXTS.values() for word in line.split()}
    assert {f"--{field.name.replace('_', '-')}" for field in fields(Layout)} - used == {"--private"}


def keys_by_the_whole_file(path, layout, declared, read=sources._read_json):
    return read(path, layout, ())


def any_comma_decides(_, cells):
    return "," if any("," in cell for column in cells for cell in column.to_pylist()) else "."


# The file that shows a fault, and what is replaced to plant it.
FAULTS = [
    ("JSON, declared", sources, "_read_json", keys_by_the_whole_file),
    ("JSON matrix", table.Table, "require_fixed_columns", lambda _: None),
    ("thousands", table, "_decimal_mark", any_comma_decides),
    ("header and a comma", outline, "_has_rival", lambda *_: False),
    ("escapes", text_reader, "_LITERAL", {"backslash": text_reader._QUOTED["double"]}),
]


@pytest.mark.parametrize(("kind", "owner", "name", "fault"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_the_search_catches_a_planted_fault(monkeypatch, kind, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    assert search_text(kind, 0) == (TEXTS[kind][-1], 0)


def test_the_search_catches_a_run_that_needs_one_holder_of_a_key(monkeypatch):
    monkeypatch.setattr(sources, "_read_json", keys_by_the_whole_file)
    with pytest.raises(AssertionError, match="The file itself"):
        search_text("JSON, no holder", 0)
