"""Given the same releases, a command writes the same files and pictures for two neighbours, byte for byte."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from npm_toolkit.audit import neighbours
from npm_toolkit.audit.tape import taped
from npm_toolkit.cli import main

ROWS = [pd.DataFrame(rows).add_prefix("x") for rows in neighbours.row_pairs()["a huge row"]]
ENTRIES = [pd.DataFrame(rows).add_prefix("x") for rows in neighbours.entry_pairs(False)["a huge row"]]
RATINGS = [
    pd.DataFrame(dict(zip(("user", "item", "rating"), columns, strict=True)))
    for columns in neighbours.user_pairs(6)["an item rated by one user"]
]


@pytest.mark.parametrize(
    ("line", "tables", "prints_labels"),
    [
        ("svd -k 2 --max-norm 1 --out out", ROWS, False),
        ("svd -k 2 --max-change 1 --out out", ENTRIES, False),
        ("cluster -k 2 --max-change 1 --out out", ENTRIES, False),
        ("cluster -k 2 --max-norm 1 --subspace-dim 1 --out out", ROWS, True),
        ("complete --rating-range 1 5 --model out/model.npz", RATINGS, False),
    ],
)
def test_files_hold_only_released_values(line, tables, prints_labels, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def publish(table, replay=()):
        table.to_csv("data.csv", index=False)
        Path("out").mkdir()
        with taped(replay) as draws, pytest.raises(SystemExit) as stop:
            main(f"{line} data.csv --plot out/plot.png --epsilon 1 --delta 1e-6 --seed 0".split())
        out, err = capsys.readouterr()
        assert not stop.value.code, err
        files = {path.name: path.read_bytes() for path in Path("out").iterdir()}
        shutil.rmtree("out")
        return files if prints_labels else files | {"stdout": out}, draws

    recorded, draws = publish(tables[1])
    replayed, _ = publish(tables[0], draws)
    assert len(recorded) > 2
    assert [name for name in recorded | replayed if recorded.get(name) != replayed.get(name)] == []
