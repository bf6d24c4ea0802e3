"""How long the command line takes to start, and to read ratings."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.harness import peak_bytes, print_table, race
from npm_toolkit import datasets
from npm_toolkit.io.layout import Layout
from npm_toolkit.io.long import read_long


def read(_: Path | None) -> None:
    users, items, stars = datasets.ratings(70_000, 10_000, 10_000_000, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "ratings.csv"
        pd.DataFrame({"user": users, "item": items, "rating": stars}).to_csv(path, index=False)
        job = partial(read_long, path, Layout())
        rise, _peak = peak_bytes(job)
        (seconds,) = race(job)
        print_table(
            ["CSV file", "Seconds", "Target", "Extra memory"],
            [["10 million ratings", f"{seconds:.1f}", "< 10", f"{rise / 1e9:.1f} GB"]],
        )


def start(_: Path | None) -> None:
    command = [sys.executable, "-m", "npm_toolkit", "--help"]
    (seconds,) = race(partial(subprocess.run, command, check=True, capture_output=True), repeats=7)
    print_table(["Command", "Seconds", "Target"], [["`npm-toolkit --help`", f"{seconds:.2f}", "< 0.6"]])


SECTIONS = {"read": read, "start": start}
