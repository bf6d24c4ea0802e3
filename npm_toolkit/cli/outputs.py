"""Check where results will go before any budget is spent, and write a private command's folder."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import typer

import npm_toolkit as nt
from npm_toolkit.cli.console import say
from npm_toolkit.cli.options import arguments
from npm_toolkit.cli.write import write_table
from npm_toolkit.storage.atomic import check_writable
from npm_toolkit.storage.folder import (
    RECEIPT,
    Writer,
    check_folder,
    fill_folder,
    kept_on_failure,
    write_folder,
)

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".npy", ".npz", ".gz", ".zip", ".json")

MODEL = "model.npz"
REPORT = "report.html"


def check_outputs(
    inputs: Iterable[Path | None],
    *,
    files: Sequence[Path | None] = (),
    table: Path | None = None,
    plot: Path | None = None,
) -> None:
    """Raise before any work is done, or any budget spent, if an output could not be written."""
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"Cannot write {plot}: a plot's name ends in {', '.join(_PLOT_SUFFIXES)}.")
    if table and table.suffix.lower() in _NOT_TEXT:
        raise ValueError(f"Cannot write {table}: tables are written as text. Name it .csv or .tsv.")
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, [*files, table, plot]):
        if path.resolve() in taken:
            raise ValueError(f"Cannot write {path}: this command uses it for something else. Rename it.")
        check_writable(path)
        taken.add(path.resolve())


def files_in(folder: Path, names: Iterable[str]) -> list[Path]:
    """Make `folder` if need be, and return the paths of these files in it."""
    if folder.exists() and not folder.is_dir():
        raise OSError(f"Cannot write in {folder}: it is not a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    return [folder / name for name in names]


@dataclass(frozen=True)
class Destination:
    """A folder that has been checked, the place for ``--plot``, and the receipt's record of the run."""

    folder: Path
    plot: Path | None
    origin: Mapping[str, Any]

    def keeping(self, result: Any, receipt: nt.Receipt) -> AbstractContextManager[None]:
        """Keep a result that was paid for, if the block that makes its tables and pictures fails."""
        record = {**stated(receipt), **self.origin}
        rescue = partial(fill_folder, writers={MODEL: _writer(MODEL, result)}, record=record)
        return kept_on_failure(self.folder, [rescue])

    def write(
        self,
        contents: Mapping[str, Any],
        guarantee: Mapping[str, Any],
        picture: Any = None,
        personal: Collection[str] = (),
    ) -> None:
        """Write tables, figures and results by name. A `picture` in the folder is part of the release.

        The results also get their report.
        """
        is_inside = self.plot and self.plot.parent.resolve() == self.folder.resolve()
        chosen = {self.plot.name: picture} if self.plot and is_inside else {}
        writers = {name: _writer(name, content) for name, content in {**contents, **chosen}.items()}
        writers |= _report_writers([content for name, content in contents.items() if name.endswith(".npz")])
        record = {**guarantee, **self.origin}
        # If it is a table or a picture that cannot be written, the models still hold all that was paid for.
        models = {name: write for name, write in writers.items() if name.endswith(".npz")}
        fallbacks = [
            partial(fill_folder, writers=writers, record=record, personal=personal),
            partial(fill_folder, writers=models, record=record),
        ]
        with kept_on_failure(self.folder, fallbacks):
            replaced = write_folder(self.folder, writers, record, personal=personal, chosen=chosen)
        if replaced:
            say(f"Replaced the earlier release in {self.folder}. Any budget that it spent stays spent.")
        if self.plot and not chosen:
            nt.plots.save(picture, self.plot)


def prepare(
    context: typer.Context,
    folder: Path,
    names: Sequence[str],
    inputs: Iterable[Path | None],
    plot: Path | None = None,
) -> Destination:
    """Raise, before any budget is spent, if these files could not be written."""
    used = [Path(path) for path in (*inputs, context.params.get("ledger")) if path]
    check_outputs(used, files=files_in(folder, [RECEIPT]), plot=plot)
    for name in check_folder(folder, [*names, REPORT]):
        if (folder / name).resolve() in map(Path.resolve, used):
            raise ValueError(f"This run reads {folder / name}, and would remove it. Pass another --out.")
    # The date is that of the run's start. That of its end would show how long the data took to process.
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return Destination(
        folder, plot, {"version": nt.__version__, "date": date, "arguments": arguments(context)}
    )


def stated(receipt: nt.Receipt, **facts: Any) -> dict[str, Any]:
    return {"statement": str(receipt), **receipt.to_dict(), **facts}


def _report_writers(results: Sequence[Any]) -> dict[str, Writer]:
    """Draw the page now. If that fails, the release that was paid for is written without it."""
    try:
        from npm_toolkit.reporting.page import rendered

        page = rendered(*results)
    except Exception as error:
        say(f"The release has no {REPORT}, which could not be drawn: {error}")
        return {}
    return {REPORT: lambda path: path.write_bytes(page)}


def _writer(name: str, content: Any) -> Writer:
    if name.endswith(".csv"):
        return partial(write_table, [content])
    if name.endswith(".npz"):
        # Unlike `save`, this keeps no copy on failure, since the folder is kept as a whole.
        return lambda path: content._to_archive().write(path)  # noqa: SLF001

    return partial(nt.plots.save, content)
