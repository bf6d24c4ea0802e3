"""The ``--ledger`` of a private command."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.invocation import arguments

if TYPE_CHECKING:
    from npm_toolkit.privacy.ledger import Ledger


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
        options.refuse("is kept in a ledger, so it needs --ledger", note=note)
        return None
    options.refuse(
        "makes a run NOT private, so no ledger can account for it. Drop it, or --ledger", seed=seed
    )

    from npm_toolkit.privacy.accounting import check_budget
    from npm_toolkit.privacy.ledger import ROUNDING, Guarantee, Ledger

    ledger = Ledger.open(path, note=note, command=shlex.join(arguments(context)))
    calls = [Guarantee(*check_budget(epsilon, delta)) for epsilon in epsilons]
    account = ledger.report().account
    cap = account.cap
    if (delta == 0) != cap.pure:
        raise ValueError(
            f"{path} has δ = {cap.delta:g} and this run δ = {delta:g}. "
            "A ledger holds runs with --delta 0 or runs with a larger one, not both."
        )
    if account.cost + math.fsum(call.cost for call in calls) > cap.cost * (1 + ROUNDING):
        most = account.largest_epsilon
        raise ValueError(
            f"{'This run' if len(calls) == 1 else f'These {len(calls)} runs together'} would pass this "
            f"ledger's cap: it has spent ε = {account.spent:.4g} of {cap.epsilon:g} at δ = {cap.delta:g}. "
            + (f"One more run may ask for --epsilon {most:g} at that δ." if most else "Nothing is left.")
        )
    return ledger
