"""Flags that several commands share, and the record of those that were given."""

import functools
import inspect
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

import npm_toolkit as nt
from npm_toolkit.cli.console import on_terminal
from npm_toolkit.cli.flag_rules import check_flags, refuse
from npm_toolkit.reading.layout import Layout

# A receipt leaves these out. A seed gives away the noise, and the other two concern only the curator.
_WITHHELD = ("seed", "scheduler", "note")
# A layout holds tuples, which are typed with commas or as a repeated flag.
_AS_TYPED = {"missing": list[str] | None, "columns": str | None, "skip_columns": str | None}


def flag(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def _not_empty(name: str | None) -> str | None:
    """Refuse what an unset shell variable gives, which would quietly protect less."""
    if name == "":
        raise typer.BadParameter("it is empty.")
    return name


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
Device = Annotated[str | None, flag("Running", "cpu, cuda or cuda:N.")]
Key = Annotated[str | None, flag("Reading files", "The array to take from an .npz file.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Plot = Annotated[Path | None, typer.Option(help="Save a picture as .png, .svg or .pdf.", metavar="FILE")]
MatrixFile = Annotated[
    Path,
    typer.Argument(metavar="MATRIX", help="A table, .npy, .npz, .mtx or Parquet, with a row for each point."),
]
ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A file from `complete --model`.")]
MinRating = Annotated[
    float | None, typer.Option(help="The least value that makes a row an event or a hit.", metavar="R")
]
Missing = Annotated[
    list[str] | None,
    typer.Option(
        help="pairwise, mean or drop allows missing values. Any other word marks one. May be repeated."
    ),
]
Top = Annotated[int, typer.Option("--top", "-n", help="Items for each user.", min=1)]
SchemaFile = Annotated[
    Path | None, flag("Privacy", "The columns of a table of people, as for pca.", "--schema", metavar="FILE")
]


@dataclass(frozen=True)
class Run:
    """The flags of every command that can make a private release."""

    context: typer.Context
    epsilon: Annotated[float | None, flag("Privacy", "The privacy budget ε. Smaller is more private.")] = None
    delta: Annotated[
        float | None, flag("Privacy", "δ, well below one over the number of people, such as 1e-6.")
    ] = None
    ledger: Annotated[
        Path | None, flag("Privacy", "Charge the run to this file from `ledger create`.", metavar="FILE")
    ] = None
    note: Annotated[str | None, flag("Privacy", "The release's purpose, for the ledger.", metavar="TEXT")] = (
        None
    )
    seed: Annotated[int | None, flag("Running", "Repeat a run exactly. It is then NOT private.", min=0)] = (
        None
    )
    device: Device = None
    scheduler: Annotated[
        str | None, flag("Running", "Run on this trusted Dask scheduler.", metavar="ADDRESS")
    ] = None

    def settings(self, *epsilons: float) -> dict[str, Any]:
        """Return the library's arguments. A ledger must afford the run, or all of the runs at `epsilons`."""
        settings = {"seed": self.seed, "device": self.device, "progress": on_terminal()}
        if self.epsilon is None and not epsilons:
            return settings
        ledger = self.ledger and self._checked_ledger(self.ledger, epsilons or (self.epsilon,))
        return settings | {"epsilon": self.epsilon, "delta": self.delta, "ledger": ledger}

    def _checked_ledger(self, path: Path, epsilons: Sequence[float | None]) -> "nt.Ledger":
        from npm_toolkit.privacy.accounting import Cost, Guarantee, check_budget, compose

        refuse(
            "makes a run NOT private, so no ledger can account for it. Drop it, or --ledger", seed=self.seed
        )
        ledger = nt.Ledger.open(path, note=self.note, command=shlex.join(arguments(self.context)))
        calls = [Guarantee(*check_budget(epsilon, self.delta)) for epsilon in epsilons]
        account = ledger.report().account
        # A single run may still choose a pure method, which the pure reserve pays for. It checks that itself.
        if len(calls) > 1 or not account.holds(Cost(calls[0].epsilon)):
            subject = "This run" if len(calls) == 1 else f"These {len(calls)} runs together"
            account.check_cost(compose([call.cost for call in calls]), subject)
        return ledger


_repeat_flag = functools.partial(flag, "Repeat purchases")


@dataclass(frozen=True)
class History:
    """The flags that fold users into a saved model."""

    history: Annotated[
        Path | None, typer.Option(help="Ratings or events of the users to fold in. A private model needs it.")
    ] = None
    min_rating: MinRating = None
    repeats: Annotated[
        bool, _repeat_flag("List users' own items too, by how often and how lately.", "--repeats")
    ] = False
    time: Annotated[
        str | None, _repeat_flag("The column of --history with dates or Unix seconds.", metavar="NAME")
    ] = None
    time_format: Annotated[
        str | None,
        _repeat_flag(
            "day-first, month-first, yyyymmdd, days (a spreadsheet's), seconds, or a strptime pattern.",
            metavar="FORMAT",
        ),
    ] = None
    now: Annotated[
        str | None, _repeat_flag("Count age from this time, not from each user's last.", metavar="TIME")
    ] = None
    half_life: Annotated[
        float | None, _repeat_flag("An event's weight halves in this time: 90.", metavar="DAYS")
    ] = None
    device: Device = None


def _flags_of(group: Any) -> Iterator[inspect.Parameter]:
    """Yield the parameters from which typer makes a flag for each field of a dataclass."""
    for name, field in inspect.signature(group).parameters.items():
        if group is not Layout:
            yield field
        elif name != "private":
            kind, text = get_args(field.annotation)
            option = flag("Reading files", text, *([f"--{name}"] if kind is bool else []))
            default = False if kind is bool else None
            yield field.replace(annotation=Annotated[_AS_TYPED.get(name, kind), option], default=default)


def with_flags(*, without: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turn each argument that is a dataclass, such as `Layout` or `Run`, into flags, and check all flags."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command).parameters
        groups = {
            name: [each for each in _flags_of(parameter.annotation) if each.name not in without]
            for name, parameter in own.items()
            if is_dataclass(parameter.annotation)
        }

        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            private = values.get("epsilon", values.get("epsilons")) is not None
            check_flags(values["context"], private)
            for name, flags in groups.items():
                given = {each.name: _parsed(each, values[each.name]) for each in flags}
                values[name] = own[name].annotation(**given)
            values["layout"] = replace(values["layout"], private=private)
            command(**{name: values[name] for name in own})

        context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
        plain = (parameter for name, parameter in own.items() if name not in groups)
        flat = {
            each.name: each.replace(kind=context.kind) for each in chain([context], plain, *groups.values())
        }
        wrapper.__signature__ = inspect.Signature(list(flat.values()))  # type: ignore[attr-defined]
        wrapper.__annotations__ = {name: each.annotation for name, each in flat.items()}
        return wrapper

    return decorate


def _parsed(parameter: inspect.Parameter, value: Any) -> Any:
    if parameter.name not in _AS_TYPED:
        return value
    return tuple(map(str.strip, value.split(",")) if value and isinstance(value, str) else value or ())


def choose_unit(
    max_norm: float | None, max_change: float | None, symmetric: bool = False
) -> "nt.Row | nt.Entry":
    if max_norm is not None and max_change is None:
        return nt.Row(max_norm)
    if max_change is not None and max_norm is None:
        return nt.Entry(max_change, symmetric)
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
