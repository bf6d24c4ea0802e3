"""The ``npm-toolkit`` command. Each command imports the library when it runs, so that help is quick."""

import io
import sys

import typer

from npm_toolkit.cli import (
    audit,
    cluster,
    complete,
    demo,
    evaluate,
    export,
    inspect,
    ledger,
    pca,
    plan,
    predict,
    recommend,
    similar,
    svd,
    transform,
)
from npm_toolkit.cli.messages import messages_on_stderr, say

app = typer.Typer(
    help="Differentially private SVD and PCA, matrix completion and subspace clustering.",
    add_completion=False,
    # Locals hold ratings, so no traceback may print them.
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    complete.complete,
    predict.predict,
    recommend.recommend,
    similar.similar,
    evaluate.evaluate,
    export.export,
    inspect.inspect,
    plan.plan,
    pca.pca,
    transform.transform,
    svd.svd,
    cluster.cluster,
    audit.audit,
):
    app.command()(command)
app.add_typer(ledger.app, name="ledger")


def main(arguments: list[str] | None = None) -> None:
    """Run one command. A mistake in its flags or files ends it with one line on stderr."""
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
