import subprocess
import sys
from pathlib import Path

import pytest
import typer

from npm_toolkit.cli import app, flag_rules

COMMANDS = [command.callback.__name__ for command in app.registered_commands]


def test_help_loads_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "npm_toolkit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pandas", "matplotlib"}


def test_every_command_has_help(cli):
    listing = cli("").out
    for command in COMMANDS:
        assert command in listing
        assert "Usage" in cli(f"{command} --help").out


def test_the_rules_name_flags_that_exist():
    commands = typer.main.get_command(app).commands.values()
    flags = {parameter.opts[0] for command in commands for parameter in command.params}
    rules = [*flag_rules._NEEDS, *flag_rules._EXCLUDES.items()]
    assert {flag for rule in rules for side in rule for flag in side.split()} <= flags


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("complete", "RATINGS"),
        ("frobnicate", "frobnicate"),
        ("complete absent.csv --model m.npz", "absent.csv does not exist"),
        ("complete r.csv --model m.npz --delta 1e-6", "--delta is for a private run"),
        ("complete r.csv --model m.npz --delta 0", "--delta is for a private run"),
        ("complete r.csv --model m.npz --rating-range 1 5", "--rating-range is for a private run"),
        ("complete r.csv --model m.npz --items i.txt", "--items is for a private run"),
        ("complete r.csv --model m.npz --max-items-per-user 5", "--epsilon"),
        ("complete r.csv --model m.npz --scheduler nowhere", "--scheduler needs --epsilon"),
        ("complete r.csv --model m.npz --epsilon 1", "needs --delta"),
        ("complete r.csv --model m.npz --epsilon 1 --delta 1e-6", "needs --rating-range"),
        ("complete r.csv --model r.csv", "uses it for something else"),
        ("complete r.csv --model absent/m.npz", "Cannot write"),
        ("complete r.csv --model m.npz --filled f.xlsx", "Cannot write"),
        ("complete r.csv --model m.npz --plot p.doc", "Cannot write"),
        ("complete r.csv --model m.npz --device cuda:99", "not there"),
        ("complete r.csv --model m.npz --encoding klingon", "--encoding"),
        ("inspect r.csv", "not an npm-toolkit model"),
        ("svd r.csv -k 1 --out o --max-norm 1", "--epsilon"),
        ("svd r.csv -k 1 --out o --epsilon 1 --delta 0", "--max-norm"),
        ("svd r.csv -k 1 --out o --epsilon 1 --delta 0 --max-norm 1 --max-change 1", "either"),
        ("svd r.csv -k 1 --out o --epsilon 1 --delta 0 --max-norm 1 --symmetric", "--symmetric"),
        ("svd r.csv -k 1 --out o --epsilon 0 --delta 0 --max-norm 1 --no-header", "epsilon"),
        ("svd r.csv -k 1 --out r.csv --epsilon 1 --delta 0 --max-norm 1", "not a folder"),
        ("cluster r.csv --max-change 1", "--max-change is for a private run"),
        ("cluster r.csv --projection fjlt", "needs --components"),
        ("cluster r.csv --max-norm 1", "--max-norm is for a private run"),
        ("cluster r.csv --epsilon 1 --delta 1e-6 --max-change 1", "--clusters"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(cli, line, message):
    Path("r.csv").write_text("1,1,4\n1,2,3\n2,1,5\n")
    assert message in cli(line, fails=True).err.splitlines()[-1]
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["r.csv"]
