"""The ``npm-toolkit`` command. Each command imports the library when it runs, so that help is quick."""

import atexit
import gc
import io
import sys

import typer

from npm_toolkit.cli.budget_commands import ledger, plan
from npm_toolkit.cli.check_commands import audit, demo, inspect
from npm_toolkit.cli.cluster_commands import cluster
from npm_toolkit.cli.console import messages_on_stderr, say
from npm_toolkit.cli.covariance_commands import combine, describe, regress
from npm_toolkit.cli.decomposition_commands import pca, svd
from npm_toolkit.cli.model_commands import export, predict, recommend, similar, transform
from npm_toolkit.cli.rating_commands import complete, evaluate

_OBJECTS_PER_COLLECTION = 100_000

app = typer.Typer(
    help="Differentially private PCA and SVD, recommenders, clustering and graph embeddings. Wide tables, "
    "large graphs, ratings and clusters take noisy steps. Narrow tables and clicks iterate on one release.",
    epilog="From clicks or purchases to lists: complete LOG --implicit --model m.npz, then recommend m.npz.",
    add_completion=False,
    # Locals hold ratings, so no traceback may print them.
    pretty_exceptions_enable=False,
)
for command in (
    demo,
    complete,
    predict,
    recommend,
    similar,
    evaluate,
    export,
    inspect,
    plan,
    pca,
    combine,
    describe,
    regress,
    transform,
    svd,
    cluster,
    audit,
):
    app.command()(command)
app.add_typer(ledger, name="ledger")


def main(arguments: list[str] | None = None) -> None:
    """Run one command. A mistake in its flags or files ends it with one line on stderr."""
    if arguments is None:
        # Searching the libraries for cycles, as they load and at the exit, is a sixth of a short run.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)
    run(app, "npm-toolkit", (sys.argv[1:] if arguments is None else arguments) or ["--help"])


def run(program: typer.Typer, name: str, arguments: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        with messages_on_stderr():
            sys.exit(program(arguments, prog_name=name, standalone_mode=False))
    except typer.TyperException as error:
        say(f"Error: {error.format_message()} See --help.")
        sys.exit(2)
    except (ValueError, OSError, MemoryError) as error:
        say(f"Error: {' '.join(str(error).splitlines()) or type(error).__name__}")
        sys.exit(1)
    except RuntimeError as error:
        # torch's own class is not named, so that help need not import it.
        if type(error).__name__ != "OutOfMemoryError" and "can't allocate memory" not in str(error):
            raise
        say("Error: the device ran out of memory. Ask for a lower rank or, on a GPU, pass --device cpu.")
        sys.exit(1)
