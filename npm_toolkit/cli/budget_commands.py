"""``ledger`` keeps a privacy budget, and ``plan`` forecasts what one will buy."""

from dataclasses import asdict
from decimal import ROUND_CEILING, Context
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import npm_toolkit as nt
from npm_toolkit.cli import options
from npm_toolkit.cli.console import as_json, print_rows, print_text, say
from npm_toolkit.cli.outputs import check_outputs
from npm_toolkit.conventions import LIST_LENGTH, USUAL_DELTA

ledger = typer.Typer(help="Keep one privacy budget for many runs, and report on it.")

LedgerFile = Annotated[Path, typer.Argument(metavar="FILE", help="The ledger's file.")]

_EPSILONS = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)


@ledger.command()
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
    pure_epsilon: Annotated[
        float,
        typer.Option(
            help="The part of --epsilon reserved for pure releases: runs with --delta 0, and randomized "
            "response on graphs. Gaussian releases get the rest."
        ),
    ] = 0.0,
) -> None:
    """Make a new ledger. An existing file is never overwritten."""
    nt.Ledger.create(file, epsilon, delta, selection_delta, pure_epsilon=pure_epsilon)
    print_text(
        f"Created {file} with ε = {epsilon:g}, δ = {delta:g}. Give it to each private run with --ledger."
    )
    if delta and not selection_delta:
        say("It has no --selection-delta, so runs on ratings or events will need a catalogue (--items).")


@ledger.command()
def record(
    file: LedgerFile,
    note: Annotated[str, typer.Option(help="What the release is.")],
    epsilon: Annotated[float | None, typer.Option(help="The ε of a pure release.")] = None,
    mu: Annotated[
        float | None,
        typer.Option(help="The μ of a Gaussian release: L2 sensitivity over the noise's standard deviation."),
    ] = None,
) -> None:
    """Charge a release that another tool makes. Do so first, as one that does not fit is refused."""
    number = nt.Ledger.open(file).record(note, epsilon=epsilon, mu=mu)
    print_text(f"Recorded as charge {number} of {file}.")


@ledger.command()
def split(
    file: LedgerFile,
    n: Annotated[int, typer.Argument(metavar="N", help="How many releases.", min=1)],
    delta: Annotated[
        float | None,
        typer.Option(help="The δ of each: the ledger's by default. With 0, the pure reserve is split."),
    ] = None,
) -> None:
    """Print the ε of each of N equal releases that use up what is left. Nothing is charged."""
    print(f"{nt.Ledger.open(file).split(n, delta=delta):g}")


@ledger.command()
def show(
    file: LedgerFile,
    form: Annotated[
        Literal["text", "markdown", "json"] | None, typer.Option("--format", help="The default is text.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Report each release, the total, what is left, and what the guarantee means."""
    if json and form not in (None, "json"):
        raise ValueError(f"--json and --format {form} ask for different things. Pass one of them.")
    report = nt.Ledger.open(file).report()
    forms = {"text": report, "markdown": report.to_markdown(), "json": as_json(report.to_dict())}
    print_text(forms["json" if json else form or "text"])


def plan(
    rows: Annotated[int, typer.Option(help="Roughly how many people.", min=1)],
    columns: Annotated[int, typer.Option(help="How many columns. Each level of a category is one.", min=1)],
    k: Annotated[int, typer.Option("--components", "-k", help="How many components.", min=1)],
    variance_shares: Annotated[
        str | None,
        typer.Option(help="The leading components' shares of the variance: 0.3,0.2,0.1.", metavar="LIST"),
    ] = None,
    epsilon: Annotated[
        list[str] | None,
        typer.Option("--epsilon", "--epsilons", help="One ε or several: 0.5,1,2.", metavar="LIST"),
    ] = None,
    delta: Annotated[
        float | None,
        typer.Option(help="δ. By default 1e-6, or a tenth of one over the rows if that is less."),
    ] = None,
    target: Annotated[float, typer.Option(help="The captured variance that is wanted.")] = 0.95,
    pca: Annotated[bool, typer.Option("--pca", help="Forecast a PCA, and not an SVD.")] = False,
    standardize: Annotated[bool, typer.Option("--standardize", help="Forecast a standardized PCA.")] = False,
    bounded: Annotated[bool, typer.Option("--bounded", help="The PCA will be given bounds.")] = False,
    heavy_tails: Annotated[
        bool, typer.Option("--heavy-tails/--light-tails", help="Whether the PCA's columns may be skewed.")
    ] = True,
    spread: Annotated[
        Literal["typical", "even"],
        typer.Option(help="typical: some columns weigh far more than others, as words do, which is easier."),
    ] = "even",
    plot: options.Plot = None,
    json: options.Json = False,
) -> None:
    """Forecast the accuracy of a private SVD or PCA. Reads no data and spends no budget."""
    epsilons = sorted(set(numbers("--epsilon", ",".join(epsilon)))) if epsilon else _EPSILONS
    shares = None if variance_shares is None else numbers("--variance-shares", variance_shares)
    check_outputs([], plot=plot)

    found = nt.forecast(
        rows,
        columns,
        k,
        epsilon=epsilons,
        delta=min(USUAL_DELTA, 1 / (10 * rows)) if delta is None else delta,
        variance_shares=shares,
        pca=pca,
        standardize=standardize,
        spread=spread,
        bounded=bounded,
        heavy_tails=heavy_tails,
    )
    captured = found.captured_variance.tolist()
    people = [found.rows_for(target, each) for each in epsilons]
    # Rounded up, so that the figure shown does reach the target.
    needed = float(Context(3, ROUND_CEILING).create_decimal(repr(found.epsilon_for(target))))
    if plot:
        nt.plots.save(
            nt.plots.accuracy(epsilons, captured, baseline=1, label="Forecast captured variance"), plot
        )
    if json:
        curve = {"epsilon": list(epsilons), "captured_variance": captured, "rows_for_target": people}
        wanted = {"target": target, "epsilon_for_target": needed}
        print(as_json({**asdict(found), **curve, **wanted}))
        return
    print(_assumptions(found, 0 if shares is None else len(shares)))
    lines = zip(epsilons, captured, people, strict=True)
    header = ("epsilon", "captured variance", f"people for {target:g}")
    print_rows([header, *((e, f"{c:.3f}", f"{n:,}") for e, c, n in lines)])
    print(f"With {rows:,} people, a captured variance of {target:g} needs ε = {needed:g}.")


def numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f'{flag} is "{text}". Pass numbers with commas between them: 0.5,0.25.') from None


def _assumptions(found: "nt.Forecast[Any]", n_given: int) -> str:
    kind = "Standardized PCA" if found.standardize else "PCA" if found.pca else "SVD"
    shares = ", ".join(f"{share:.3g}" for share in found.variance_shares[:LIST_LENGTH])
    more = ", …" if found.k > LIST_LENGTH else ""
    guessed = found.k - n_given
    note = f" ({guessed} guessed: pass --variance-shares if you know better)" if guessed > 0 else ""
    tails = "heavy" if found.heavy_tails else "light"
    table = f"\nAssumed: {'loose' if found.bounded else 'no'} bounds, and {tails} tails." if found.pca else ""
    return (
        f"{kind} of {found.n_rows:,} × {found.n_columns:,}, k = {found.k}, δ = {found.delta:g}, "
        f"by the {found.method} method.\nAssumed shares of the variance: {shares}{more}{note}.{table}"
    )
