"""Flags that several commands share, the checks on them, and the record of those that were given."""

import functools
import inspect
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from npm_toolkit.reading.layout import Layout

if TYPE_CHECKING:
    from npm_toolkit.privacy.units import Entry, Row
    from npm_toolkit.storage.ledger import Ledger


LIST_LENGTH = 10

# A seed gives away the noise of any run that shares it, and the others are the curator's own business.
_WITHHELD = ("seed", "scheduler", "note")


def flag(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def _not_empty(name: str | None) -> str | None:
    """Refuse what an unset shell variable gives, which would quietly protect less."""
    if name == "":
        raise typer.BadParameter("it is empty.")
    return name


_EPSILON = flag("Privacy", "The privacy budget ε. Smaller is more private.")
Epsilon = Annotated[float | None, _EPSILON]
RequiredEpsilon = Annotated[float, _EPSILON]
Delta = Annotated[float | None, flag("Privacy", "δ, well below one over the number of people, such as 1e-6.")]
MaxNorm = Annotated[
    float | None, flag("Privacy", "Protect whole rows, shrinking any that is longer than this.")
]
MaxChange = Annotated[float | None, flag("Privacy", "Protect one entry against a change of up to this.")]
PersonColumn = Annotated[
    str | None,
    flag(
        "Privacy",
        "Protect together all rows with the same id in this column, or none if each row is a person.",
        metavar="NAME|none",
        callback=_not_empty,
    ),
]
Nodes = Annotated[
    str | None,
    flag(
        "Privacy",
        "MATRIX is a graph on these public nodes: N for 0 to N - 1, a range such as 1-N, a file of ids, "
        "or LEFT,RIGHT if it is bipartite. Protects one edge.",
        metavar="N|1-N|FILE",
        callback=_not_empty,
    ),
]
AllowUnusable = Annotated[
    bool,
    flag("Privacy", "Run even if no item matches, or a column is nearly all unusable.", "--allow-unusable"),
]
LedgerFile = Annotated[
    Path | None, flag("Privacy", "Charge the run to this file from `ledger create`.", metavar="FILE")
]
Note = Annotated[str | None, flag("Privacy", "What the release is for, kept in the ledger.", metavar="TEXT")]
Seed = Annotated[int | None, flag("Running", "Repeat a run exactly. A seeded run is NOT private.", min=0)]
Device = Annotated[str | None, flag("Running", "cpu, cuda or cuda:N.")]
Scheduler = Annotated[str | None, flag("Running", "Run on this trusted Dask scheduler.", metavar="ADDRESS")]
Key = Annotated[str | None, flag("Reading files", "The array to take from an .npz file.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Plot = Annotated[Path | None, typer.Option(help="Save a picture as .png, .svg or .pdf.", metavar="FILE")]
MatrixFile = Annotated[
    Path,
    typer.Argument(metavar="MATRIX", help="A table, .npy, .npz, .mtx or Parquet, with a row for each point."),
]
ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A file from `complete --model`.")]
History = Annotated[
    Path | None, typer.Option(help="Ratings or events of the users to fold in. A private model needs it.")
]
MinRating = Annotated[
    float | None, typer.Option(help="The least rating or count that makes a row an event.", metavar="R")
]
Repeats = Annotated[
    bool,
    flag("Repeat purchases", "List each user's own items too, by how often and how lately.", "--repeats"),
]
Time = Annotated[
    str | None,
    flag("Repeat purchases", "The column of --history with dates or Unix seconds.", metavar="NAME"),
]
TimeFormat = Annotated[
    str | None,
    flag(
        "Repeat purchases",
        "day-first, month-first, yyyymmdd, days (a spreadsheet's), seconds, or a strptime pattern.",
        metavar="FORMAT",
    ),
]
Now = Annotated[
    str | None,
    flag("Repeat purchases", "Count age from this time, not from each user's last.", metavar="TIME"),
]
HalfLife = Annotated[
    float | None, flag("Repeat purchases", "An event's weight halves in this time: 90.", metavar="DAYS")
]
Missing = Annotated[
    list[str] | None,
    typer.Option(
        help="pairwise, mean or drop allows missing values. Any other word marks one. May be repeated."
    ),
]
Top = Annotated[int, typer.Option("--top", "-n", help="Items for each user.", min=1)]

_LAYOUT_FLAGS: dict[str, tuple[Any, ...]] = {
    "wide": (bool, "Ratings have a row for each user and a column for each item.", "--wide"),
    "missing": (list[str] | None, "A mark for a missing rating. May be repeated."),
    "columns": (str | None, "A long table's columns in order, by name or position: 2,1,3."),
    "id_column": (str | None, "A wide table's column of ids, by name or position, or none."),
    "skip_columns": (str | None, "A wide table's columns to leave out, by name or position: 1,age."),
    "header": (bool | None, "Whether the first row names the columns.", "--header/--no-header"),
    "header_rows": (int | None, "The number of rows in the header, of which the first has the names."),
    "skip_lines": (int | None, "The number of lines above the table."),
    "separator": (str | None, "comma, semicolon, tab, space, pipe, or the characters themselves."),
    "quotes": (
        str | None,
        'How a quote is written in a cell: double (""), backslash, or none for plain text.',
    ),
    "comments": (str | None, "What starts a comment line: #, %, #% or none."),
    "row_names": (
        bool | None,
        "Whether the header lacks the first column, as in R.",
        "--row-names/--no-row-names",
    ),
    "decimal": (str | None, "The decimal mark: . or ,"),
    "encoding": (str | None, "The text's encoding, such as cp1252, if it is not Unicode."),
    "sheet": (str | None, "The workbook's sheet."),
}


def with_layout(*, without: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the flags for reading tables, and hand them to it as its argument `layout`."""
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if kind is bool else None,
            annotation=Annotated[kind, flag("Reading files", *text_and_names)],
        )
        for name, (kind, *text_and_names) in _LAYOUT_FLAGS.items()
        if name not in without
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            given = {parameter.name: values.pop(parameter.name) for parameter in added}
            for name in ("columns", "skip_columns"):
                given[name] = (
                    tuple(part.strip() for part in given[name].split(",")) if given.get(name) else ()
                )
            given["missing"] = tuple(given.get("missing") or ())
            private = values.get("epsilon", values.get("epsilons")) is not None
            command(layout=Layout(**given, private=private), **values)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "layout"]
        wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in [*own, *added]}
        return wrapper

    return decorate


def check_privacy_flags(epsilon: float | None, delta: float | None, **private_only: object) -> None:
    """Refuse a privacy flag without --epsilon, so that nobody gets a non-private result by accident."""
    if epsilon is None:
        refuse(
            "is for a private run. Pass --epsilon too, or drop it for a NON-private result",
            delta=delta,
            **private_only,
        )
    else:
        required_delta(delta)


def required_delta(delta: float | None) -> float:
    if delta is None:
        raise ValueError("--epsilon needs --delta, well below one over the number of people, such as 1e-6.")
    return delta


def refuse(reason: str, **flags: object) -> None:
    """Raise if any of these flags was given."""
    for name, value in flags.items():
        if value is not None and value is not False:
            raise ValueError(f"--{name.replace('_', '-')} {reason}.")


def choose_unit(max_norm: float | None, max_change: float | None, symmetric: bool = False) -> "Row | Entry":
    from npm_toolkit.privacy.units import Entry, Row

    if max_norm is not None and max_change is None:
        return Row(max_norm)
    if max_change is not None and max_norm is None:
        return Entry(max_change, symmetric)
    raise ValueError(
        "Pass either --max-norm, to protect whole rows, or --max-change, to protect single entries. "
        "Choose the bound without looking at the data."
    )


def arguments(context: typer.Context) -> list[str]:
    """Return the command and the arguments that were given. Files go by name, without their folders."""
    words = [context.info_name or ""]
    for parameter in context.command.params:
        value = context.params.get(parameter.name or "")
        if value is None or value == parameter.default:
            continue
        flag = parameter.opts[:1] if parameter.param_type_name == "option" else []
        if isinstance(value, bool):
            words += flag if value else parameter.secondary_opts[:1]
        elif parameter.name in _WITHHELD:
            words += [*flag, "(withheld)"]
        elif isinstance(value, Path) or parameter.name == "nodes":
            parts = str(value).split(",") if parameter.name == "nodes" else [value]
            words += [*flag, ",".join(Path(part).name or "." for part in parts)]
        elif parameter.nargs == -1:
            words += [Path(each).name or "." for each in value]
        elif parameter.multiple:
            words += [word for each in value for word in (*flag, str(each))]
        else:
            words += [*flag, *map(str, value if isinstance(value, tuple) else [value])]
    # Bytes of a name that are not UTF-8 arrive as surrogates, which no receipt can hold.
    return [word.encode(errors="backslashreplace").decode() for word in words]


def open_ledger(
    context: typer.Context,
    path: Path | None,
    note: str | None,
    epsilons: Sequence[float | None],
    delta: float | None,
    seed: int | None,
) -> "Ledger | None":
    """Open the ledger, if there is one, and refuse runs that it cannot afford all together."""
    if path is None:
        refuse("is kept in a ledger, so it needs --ledger", note=note)
        return None
    refuse("makes a run NOT private, so no ledger can account for it. Drop it, or --ledger", seed=seed)

    from npm_toolkit.privacy.accounting import Cost, Guarantee, check_budget, compose
    from npm_toolkit.storage.ledger import Ledger

    ledger = Ledger.open(path, note=note, command=shlex.join(arguments(context)))
    calls = [Guarantee(*check_budget(epsilon, delta)) for epsilon in epsilons]
    account = ledger.report().account
    # One run's method is not chosen yet, and may be a pure one. The call then checks what it does cost.
    if len(calls) > 1 or not account.holds(Cost(calls[0].epsilon)):
        subject = "This run" if len(calls) == 1 else f"These {len(calls)} runs together"
        account.check_cost(compose([call.cost for call in calls]), subject)
    return ledger
