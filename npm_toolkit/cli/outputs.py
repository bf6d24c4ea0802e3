"""Check where results will go before any budget is spent, and write a private command's folder."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from npm_toolkit import __version__
from npm_toolkit.cli.console import say
from npm_toolkit.cli.options import arguments
from npm_toolkit.storage.atomic import check_writable
from npm_toolkit.storage.folder import (
    RECEIPT,
    Writer,
    check_folder,
    fill_folder,
    kept_on_failure,
    write_folder,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from npm_toolkit.storage.public_receipt import Receipt

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")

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
    from npm_toolkit.cli.write import check_table_path

    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"Cannot write {plot}: a plot's name ends in {', '.join(_PLOT_SUFFIXES)}.")
    if table:
        check_table_path(table)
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


def labelled(values: Any, id_name: str, row_ids: Any = None, column_ids: Any = None) -> "pd.DataFrame":
    """Return a matrix as a table with a first column of ids. Ids that are not given count from 1."""
    import pandas as pd

    n_rows, n_columns = values.shape
    frame = pd.DataFrame(values, columns=range(1, n_columns + 1) if column_ids is None else column_ids)
    frame.insert(0, id_name, range(1, n_rows + 1) if row_ids is None else row_ids, allow_duplicates=True)
    return frame


@dataclass(frozen=True)
class Destination:
    """A folder that has been checked, the place for ``--plot``, and the receipt's record of the run."""

    folder: Path
    plot: Path | None
    origin: Mapping[str, Any]

    def keeping(self, result: Any, receipt: "Receipt") -> AbstractContextManager[None]:
        """Keep a result that was paid for, if the block that makes its tables and pictures fails."""
        record = {**stated(receipt), **self.origin}
        return kept_on_failure(
            self.folder, [partial(fill_folder, writers={MODEL: result.save}, record=record)]
        )

    def write(
        self,
        contents: Mapping[str, Any],
        guarantee: Mapping[str, Any],
        picture: "Figure | None" = None,
        personal: Collection[str] = (),
    ) -> None:
        """Write tables, figures and results by name. A `picture` in the folder is part of the release.

        The results also get their report.
        """
        chosen = {}
        if self.plot and self.plot.parent.resolve() == self.folder.resolve():
            chosen[self.plot.name] = picture
        writers = {name: _writer(name, content) for name, content in {**contents, **chosen}.items()}
        writers |= _report_writers([content for name, content in contents.items() if name.endswith(".npz")])
        record = {**guarantee, **self.origin}
        whole = partial(fill_folder, writers=writers, record=record, personal=personal)
        # If it is a table or a picture that cannot be written, the model still holds all that was paid for.
        models = {name: write for name, write in writers.items() if name == MODEL}
        fallbacks = [whole, partial(fill_folder, writers=models, record=record)] if models else [whole]
        with kept_on_failure(self.folder, fallbacks):
            replaced = write_folder(self.folder, writers, record, personal=personal, chosen=chosen)
        if replaced:
            say(f"Replaced the earlier release in {self.folder}. Any budget that it spent stays spent.")
        if self.plot and not chosen:
            _writer(self.plot.name, picture)(self.plot)


def prepare(
    context: typer.Context,
    folder: Path,
    names: Sequence[str],
    inputs: Iterable[Path | None],
    plot: Path | None = None,
) -> Destination:
    """Raise, before any budget is spent, if these files could not be written."""
    used = [path for path in inputs if path]
    names = [*names, REPORT]
    check_outputs(used, files=files_in(folder, [*names, RECEIPT]), plot=plot)
    for name in check_folder(folder, names):
        if (folder / name).resolve() in map(Path.resolve, used):
            raise ValueError(f"This run reads {folder / name}, and would remove it. Pass another --out.")
    # The start of the run: its end would show how long the data took.
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return Destination(folder, plot, {"version": __version__, "date": date, "arguments": arguments(context)})


def stated(receipt: "Receipt", **facts: Any) -> dict[str, Any]:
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
    from npm_toolkit.cli.write import write_table

    if name.endswith(".csv"):
        return partial(write_table, [content])
    if name.endswith(".npz"):
        return lambda path: content.save(path)

    from npm_toolkit import plots

    return partial(plots.save, content)
