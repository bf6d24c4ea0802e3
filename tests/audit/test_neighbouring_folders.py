"""One more file in a Parquet folder may stop a command. It never changes how the other files are read."""

import json
import math
import os
import tempfile
import warnings
from contextlib import chdir
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from unittest.mock import DEFAULT, patch

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from npm_toolkit.audit.faults import movement
from npm_toolkit.audit.tape import Tape
from npm_toolkit.cli import main
from npm_toolkit.data import frames
from npm_toolkit.data.matrix import parquet, parquet_files
from npm_toolkit.privacy.accounting import gaussian_epsilon
from npm_toolkit.privacy.handle import Handle
from npm_toolkit.reading import table

EPSILON = 8
DELTA = 1e-6
ROWS = np.arange(120)
# As float64 these ids are few, and this mark and these levels are other numbers.
FILE = {
    "user": 2**60 + ROWS // 2,
    "rating": np.where(ROWS % 3, 4.5, -99.9).astype("f4"),
    "item": np.where(ROWS % 2, 0.1, 0.2).astype("f4"),
}
SCHEMA = 'person = "user"\nmissing = "mean"\n[bounds]\nrating = [-100, 5]\n[categories]\nitem = [0.1, 0.2]\n'
JOBS = {
    "svd": "svd -k 1 --max-norm 5 --person-column user --out out",
    "pca": "pca -k 1 --schema s.toml --out out",
    "pca with a mark": "pca -k 1 --schema s.toml --missing -99.9 --out out",
    "pca on a scheduler": "pca -k 1 --schema s.toml --scheduler mock --out out",
    "ratings": "complete --items items.txt --missing -99.9 --rating-range 1 5 --rank 0 --model out/model.npz",
}
IN_FLOATS = pa.table({"user": [7.0], "rating": [2.0], "item": [0.1]})
ODD_CELLS = [7, 2.5, np.float32(0.1), Decimal("7.00"), "7", "2,5", "word", b"7", True, None, [7]]


def run(job, files, replay=()):
    """Return what a command published and its noise, or None if it stopped."""
    tape = Tape(0, replay)
    bind = Handle.__init__

    def bind_to_tape(self, unit, parameters, *args, **options):
        bind(self, unit, replace(parameters, seed=tape), *args, **options)

    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        warnings.catch_warnings(action="ignore"),
        patch.object(Handle, "__init__", bind_to_tape),
        patch("distributed.Client"),
        patch.multiple(
            "npm_toolkit.plots", scree=DEFAULT, loadings=DEFAULT, save=lambda _, path: path.touch()
        ),
        dask.config.set(scheduler="synchronous"),
    ):
        Path("s.toml").write_text(SCHEMA)
        Path("items.txt").write_text("0.1\n0.2\n")
        Path("out").mkdir()
        Path("lake").mkdir()
        for number, file in enumerate(files):
            pq.write_table(pa.table(file), f"lake/{number}.parquet")
        with pytest.raises(SystemExit) as stop:
            main(f"{JOBS[job]} lake --epsilon {EPSILON} --delta {DELTA} --seed 0".split())
        if stop.value.code:
            assert not any(Path("out").iterdir())
            return None
        published = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    if "receipt.json" in published:
        published["receipt.json"] = json.loads(published["receipt.json"]) | {"date": None}
    return published, tape.draws


def leaks(job, neighbours):
    """For each neighbour that runs, say if it changes what is published, or moves the releases too far."""
    published, draws = run(job, [FILE])
    for files in neighbours:
        if outcome := run(job, files, draws):
            pairs = zip(draws, outcome[1], strict=True)
            mu = math.hypot(*(movement(draw, other) / draw.scale for draw, other in pairs))
            yield outcome[0] != published or gaussian_epsilon(mu, DELTA) > EPSILON


@pytest.mark.parametrize("job", JOBS)
def test_one_more_file_stops_the_run_or_costs_one_person(job):
    rng = np.random.default_rng(list(JOBS).index(job))
    neighbours = [[IN_FLOATS, FILE]]
    for _ in range(int(os.environ.get("NEIGHBOURING_FILES", "1"))):
        names = rng.permutation(list(FILE)) if rng.random() < 0.2 else FILE
        odd = {name: pa.array([ODD_CELLS[rng.integers(len(ODD_CELLS))]]) for name in names}
        neighbours.append([odd, FILE] if rng.random() < 0.5 else [FILE, odd])
    assert set(leaks(job, neighbours)) == {False}


@pytest.mark.parametrize(("job", "column"), [("svd", "user"), ("pca", "user"), ("ratings", "rating")])
def test_a_type_that_is_common_to_the_folder_is_caught(job, column, monkeypatch):
    def read_in_common_type(file, *args):
        cells = parquet_files.read_file(file, *args)
        kinds = {pq.read_schema(path).field(column).type for path in Path(file.path).parent.iterdir()}
        if len(kinds) == 1 or column not in cells.column_names:
            return cells
        floats = cells[column].cast(pa.float64(), safe=False)
        return cells.set_column(cells.column_names.index(column), column, floats)

    for reader in frames, parquet, table:
        monkeypatch.setattr(reader, "read_file", read_in_common_type)
    assert list(leaks(job, [[IN_FLOATS, FILE]])) == [True]
