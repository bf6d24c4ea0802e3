"""``npm-toolkit ledger``."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.messages import say
from npm_toolkit.cli.outputs import as_json, print_text

app = typer.Typer(help="Keep one privacy budget for many runs, and report on it.")

LedgerFile = Annotated[Path, typer.Argument(metavar="FILE", help="The ledger's file.")]


class Format(StrEnum):
    text = "text"
    markdown = "markdown"
    json = "json"


@app.command()
def create(
    file: LedgerFile,
    epsilon: Annotated[float, typer.Option(help="The ε of all releases together.")],
    delta: Annotated[float, typer.Option(help="The δ of all releases together, such as 1e-6.")],
    selection_delta: Annotated[
        float,
        typer.Option(
            help="The part of --delta kept for runs on ratings or events that have no --items. "
            "Each such run takes half of its own δ from it."
        ),
    ] = 0.0,
) -> None:
    """Make a new ledger. An existing file is never overwritten."""
    from npm_toolkit.privacy.ledger import Ledger

    Ledger.create(file, epsilon, delta, selection_delta)
    print_text(
        f"Created {file} with ε = {epsilon:g}, δ = {delta:g}. Give it to each private run with --ledger."
    )
    if delta and not selection_delta:
        say("It has no --selection-delta, so runs on ratings or events will need a catalogue (--items).")


@app.command()
def show(
    file: LedgerFile,
    form: Annotated[Format | None, typer.Option("--format", help="The default is text.")] = None,
    json: options.Json = False,
) -> None:
    """Report each release, the total, what is left, and what the guarantee means."""
    from npm_toolkit.privacy.ledger import Ledger

    if json and form not in (None, Format.json):
        raise ValueError(f"--json and --format {form} ask for different things. Pass one of them.")
    report = Ledger.open(file).report()
    if json or form is Format.json:
        print(as_json(report.to_dict()))
    else:
        print_text(report.to_markdown() if form is Format.markdown else report)
