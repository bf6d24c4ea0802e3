"""The public ledger: a cap on the cost of several private calls, and its report for a privacy officer."""

import html
import math
import os
import re
import sqlite3
from dataclasses import asdict, dataclass
from itertools import accumulate
from numbers import Real
from pathlib import Path
from typing import Any, Self

from npm_toolkit.data.checks import check_count, check_positive
from npm_toolkit.notices import printable
from npm_toolkit.pickling import Pickled
from npm_toolkit.privacy.accounting import (
    MIN_EPSILON,
    Account,
    Charge,
    Cost,
    Guarantee,
    check_budget,
    compose,
)
from npm_toolkit.privacy.ledger_store import BaseLedger, FileStore, MemoryStore
from npm_toolkit.storage.atomic import scratch_folder, sync_folder
from npm_toolkit.storage.public_receipt import rounded_up
from npm_toolkit.types import PathLike

_COLUMNS = ("No.", "Date (UTC)", "Command", "Unit", "ε", "δ", "Total ε", "Note")
# Past this ε the factor e^ε is too large to tell a reader anything.
_MOST_TELLING_EPSILON = 10
_NOT_COVERED = (
    "Releases from the same data that were charged to no ledger, to another, or to a copy of this one.",
    "Files of scores, labels, predictions or recommendations. Each row of them is for that person alone.",
    "Messages, errors and evaluations that were shown to the curator, and anything from a seeded run.",
    "The notes in this report, and any bounds or other settings that were chosen by looking at the data.",
    "What is true of many people. A release is meant to show that, and it may apply to any one of them.",
    "The raw data, and the machines that hold it.",
)
_ONE_PERSON = "A person with several ids, or with several rows that were not grouped, is protected less."
_NO_PERSON = "A whole person. Only the change named above is hidden, and the data's shape is public."

_NO_COLUMN = "A release that names no column, or only a position, unless it had the same people as the rest."
_ON_TRUST = "A release of another tool that costs more than was recorded, or protects a smaller change."


class Ledger(Pickled, BaseLedger):
    """Cap the combined privacy cost of the calls that are given this ledger.

    A call that would pass the cap is refused before it reads any data. Copies share their state, so no
    clone, grid search or pool can reset the count. ``Ledger(epsilon, delta)`` lives in one process: pickling
    fails and a fork is refused. `Ledger.create` and `Ledger.open` keep it in a file, for any process.

    Parameters
    ----------
    epsilon, delta : float
        The guarantee of all calls together. With ``delta=0`` their ε add up. Otherwise they compose
        exactly, which fits more calls than adding would.
    selection_delta : float
        The part of `delta` kept for calls on ratings or events that select their items.
    pure_epsilon : float
        The part of `epsilon` reserved for pure releases: calls with ``delta=0``, and randomized response on
        a graph or its hubs. Gaussian releases get the rest. Neither kind can use what the other leaves.

    References
    ----------
    Calls with δ > 0 compose in μ-Gaussian differential privacy [1]_, under a privacy filter [2]_ [3]_.

    .. [1] Dong, Roth and Su. Gaussian differential privacy. JRSS B, 2022.
    .. [2] Smith and Thakurta. Fully adaptive composition for Gaussian differential privacy.
       arXiv:2210.17520, 2022.
    .. [3] Koskela, Tobaben and Honkela. Individual privacy accounting with Gaussian differential privacy.
       ICLR 2023.

    Examples
    --------
    >>> import numpy as np, npm_toolkit as nt
    >>> ledger = nt.Ledger(epsilon=2, delta=1e-6)
    >>> rows = np.ones((5000, 3))
    >>> for _ in range(3):
    ...     result = nt.private_svd(rows, 1, unit=nt.Row(2), epsilon=1, delta=1e-6, ledger=ledger)
    >>> round(ledger.spent, 2)
    1.81
    """

    def __init__(
        self, epsilon: float, delta: float, selection_delta: float = 0, *, pure_epsilon: float = 0
    ) -> None:
        super().__init__(MemoryStore(_checked_cap(epsilon, delta, selection_delta, pure_epsilon)))

    @classmethod
    def create(
        cls,
        path: PathLike,
        epsilon: float,
        delta: float,
        selection_delta: float = 0,
        *,
        pure_epsilon: float = 0,
    ) -> Self:
        """Make a ledger in a new file. An existing file is never overwritten.

        Parameters
        ----------
        path : str or path
        epsilon, delta, selection_delta, pure_epsilon : float
            As for `Ledger`. They cannot be changed later.

        Returns
        -------
        Ledger
        """
        _create_file(path, _checked_cap(epsilon, delta, selection_delta, pure_epsilon))
        return cls.open(path)

    @classmethod
    def open(cls, path: PathLike, *, note: str | None = None, command: str | None = None) -> Self:
        """Open a ledger's file. One that is missing or damaged is an error, and never a fresh budget.

        Parameters
        ----------
        path : str or path
        note : str, optional
            Recorded with each call that is charged through the returned object, such as its purpose.
        command : str, optional
            Recorded in place of the name of the function that was called.

        Returns
        -------
        Ledger
        """
        ledger = cls.__new__(cls)
        BaseLedger.__init__(ledger, FileStore(path), _text("note", note), _text("command", command))
        return ledger

    @property
    def epsilon(self) -> float:
        return self._store.cap.epsilon

    @property
    def delta(self) -> float:
        return self._store.cap.delta

    @property
    def spent(self) -> float:
        """The ε of all calls so far, at the ledger's δ."""
        return self._store.read().spent

    def record(self, note: str, *, epsilon: float | None = None, mu: float | None = None) -> int:
        """Charge a release that another tool makes. Do so first, as one that does not fit is refused.

        Its guarantee is taken on trust, and must be for the same neighbours as the ledger's other releases.

        Parameters
        ----------
        note : str
            What the release is.
        epsilon : float, optional
            The ε of a pure release, which the pure reserve pays for.
        mu : float, optional
            In place of `epsilon`, the μ of a Gaussian release: its L2 sensitivity over its noise's standard
            deviation. An (ε, δ) or a ρ alone does not give a μ.

        Returns
        -------
        int
            The number of the charge.
        """
        if (epsilon is None) == (mu is None):
            raise ValueError(
                "Pass either epsilon= (--epsilon) for a pure release, or mu= (--mu) for a Gaussian one."
            )
        if not _text("note", note).strip():
            raise ValueError("The note is empty. Say what the release is.")
        cost = Cost(check_positive("epsilon", epsilon)) if mu is None else Cost(mu=check_positive("mu", mu))
        try:
            self._account().check_cost(cost)
        except ValueError as error:
            raise ValueError(f"{error} Nothing was recorded, so the total does not cover it.") from None
        delta = self.delta if cost.mu else 0.0
        guarantee = Guarantee(cost.epsilon_at(delta), delta, 0.0)
        entry = self._charge(Charge(guarantee, cost, command="record", note=_text("note", note)))
        return int(entry["charge_number"])

    def split(self, n: int, *, delta: float | None = None) -> float:
        """Return the ε of each of `n` equal releases that use up what is left. Nothing is charged.

        Parameters
        ----------
        n : int
        delta : float, optional
            The δ that each will ask for: the ledger's by default. With 0, the pure reserve is split.

        Returns
        -------
        float
            Rounded down to four digits, so that all `n` fit.
        """
        _, delta, _ = check_budget(self.epsilon, self.delta if delta is None else delta)
        epsilon = self._store.read().largest_epsilon(delta, check_count("n", n))
        if not epsilon:
            raise ValueError(f"This ledger has too little left for {n:,} more at δ = {delta:g}.")
        return epsilon

    def report(self) -> "LedgerReport":
        """Return each release, the total, what is left, and what the guarantee means.

        Returns
        -------
        LedgerReport
            Print it, or use its ``to_markdown()``, ``to_dict()`` or ``largest_epsilon``.
        """
        return LedgerReport(self._store.read(), self._store.id)

    def __getstate__(self) -> dict[str, Any]:
        # A store in memory is left to pickle, and refuses.
        return vars(self) | {
            "_store": self._store.address() if isinstance(self._store, FileStore) else self._store
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_store"], tuple):
            self._store = FileStore.at_address(*state["_store"])

    def __repr__(self) -> str:
        try:
            return printable(
                f"<Ledger: spent ε = {rounded_up(self.spent):g} of {self.epsilon:g} at δ = {self.delta:g}>"
            )
        except (OSError, ValueError) as error:
            return f"<Ledger: {error}>"


def _checked_cap(epsilon: Any, delta: Any, selection_delta: Any, pure_epsilon: Any) -> Guarantee:
    epsilon, delta, selection_delta = check_budget(epsilon, delta, selection_delta)
    if not isinstance(pure_epsilon, Real):
        raise TypeError(f"pure_epsilon must be a number, not {pure_epsilon!r}.")
    reserve = float(pure_epsilon)
    if not (0 <= reserve <= epsilon - MIN_EPSILON if delta else reserve in (0, epsilon)):
        raise ValueError(
            f"pure_epsilon cannot be {reserve:g}. It is a part of epsilon={epsilon:g} that leaves some for "
            "Gaussian releases. With delta=0, all of epsilon is for pure ones."
        )
    return Guarantee(epsilon, delta, selection_delta, reserve)


def _text(name: str, value: str | None) -> str:
    if not isinstance(value, str | None):
        raise TypeError(f"{name} must be text, not {value!r}.")
    # Bytes of a command line that are not UTF-8 arrive as surrogates, which SQLite cannot store.
    return (value or "").encode(errors="backslashreplace").decode()


def _create_file(path: PathLike, cap: Guarantee) -> None:
    target = Path(path).absolute()
    if os.path.lexists(f"{target}-journal") and not os.path.lexists(target):
        raise FileExistsError(f"{path}-journal is part of an earlier ledger. Choose another name.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    try:
        with scratch_folder(target) as folder:
            FileStore.initialize(folder / "ledger", cap)
            # Unlike a rename, a link fails if the name is taken.
            os.link(folder / "ledger", target)
    except FileExistsError:
        raise FileExistsError(
            f"{path} already exists, and a ledger never overwrites a file. Use it, or choose another name."
        ) from None
    except (sqlite3.Error, OSError) as error:
        raise OSError(
            f"Cannot write the ledger {path}: {error}. Choose a writable folder on a local disk."
        ) from error
    sync_folder(target.parent)


@dataclass(frozen=True, repr=False)
class LedgerReport:
    """A ledger at one moment. Print it for a plain statement."""

    _account: Account
    ledger_id: str = ""

    @property
    def account(self) -> Account:
        """The cap, and the charges against it."""
        return self._account

    @property
    def largest_epsilon(self) -> float:
        """The most that one more call may ask for at the ledger's δ, rounded down. It is 0 if none fits."""
        return self._account.largest_epsilon(self._account.cap.delta)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data for JSON.

        Returns
        -------
        dict
        """
        account = self._account
        return {
            "ledger_id": self.ledger_id,
            "budget": asdict(account.cap) | {"pure_epsilon": account.cap.cost.pure_epsilon},
            "protects": account.neighbours and str(account.neighbours),
            "protected_column": account.column,
            "releases": [
                {
                    "date": charge.date,
                    "command": charge.command,
                    "note": charge.note,
                    "unit": charge.unit,
                    "grouped": charge.grouped,
                    "protected_column": charge.column,
                    "epsilon": charge.guarantee.epsilon,
                    "delta": charge.guarantee.delta,
                    **asdict(charge.cost),
                    "share": self._share(charge),
                    "charge_id": charge.id,
                }
                for charge in account.charges
            ],
            "spent": {
                "epsilon": account.spent,
                "delta": account.cap.delta if account.charges else 0.0,
                **asdict(account.cost),
            },
            "largest_epsilon": self.largest_epsilon,
            "largest_pure_epsilon": account.largest_epsilon(0),
            "meaning": self._meaning(),
            "not_covered": self._not_covered(),
        }

    def to_markdown(self) -> str:
        """Return the report as Markdown, in which notes stay plain text.

        Returns
        -------
        str
        """
        rows = [
            _COLUMNS,
            ["---"] * len(_COLUMNS),
            *([_escaped(cell) for cell in row] for row in self._rows()),
        ]
        return self._page([f"| {' | '.join(row)} |" for row in rows], "# {}", "## {}\n")

    def __repr__(self) -> str:
        rows = [_COLUMNS, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return printable(
            self._page(["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows], "{}", "{}:")
        )

    def _share(self, charge: Charge) -> float:
        """Return the part that a charge took of the Gaussian budget, or of the pure one if that is more."""
        cap = self._account.cap.cost
        cost = charge.cost
        gaussian = (cost.mu / cap.mu) ** 2 if cost.mu else 0.0
        return max(gaussian, cost.pure_epsilon / cap.pure_epsilon if cost.pure_epsilon else 0.0)

    def _page(self, table: list[str], title: str, heading: str) -> str:
        lines = [
            title.format(f"Privacy ledger {self.ledger_id}"),
            "",
            *(table if self._account.charges else ["No releases yet."]),
        ]
        for name, points in (
            ("Total", self._total()),
            ("What the guarantee means", self._meaning()),
            ("What it does not cover", self._not_covered()),
        ):
            lines += ["", heading.format(name), *(f"- {point}" for point in points)]
        return "\n".join(lines)

    def _rows(self) -> list[tuple[str, ...]]:
        charges = self._account.charges
        totals = accumulate((charge.cost for charge in charges), lambda *costs: compose(costs))
        return [
            (
                str(number),
                charge.date[:19].replace("T", " "),
                _visible(charge.command),
                _visible(_unit(charge)),
                f"{charge.guarantee.epsilon:g}",
                f"{charge.guarantee.delta:g}",
                f"{rounded_up(total.epsilon_at(self._account.cap.gaussian_delta)):g}",
                _visible(charge.note),
            )
            for number, (charge, total) in enumerate(zip(charges, totals, strict=True), 1)
        ]

    def _total(self) -> list[str]:
        account = self._account
        cap = account.cap
        most = self.largest_epsilon
        lines = [
            f"Spent: ε = {rounded_up(account.spent):g} of {cap.epsilon:g}, at δ = {cap.delta:.12g}.",
            f"One more call may ask for at most ε = {most:g}, at δ = {cap.delta:.12g}."
            if most
            else f"Nothing is left for another call at δ = {cap.delta:.12g}.",
        ]
        if cap.pure_epsilon and not cap.pure:
            lines.append(
                f"Of the ε, {cap.pure_epsilon:g} is reserved for pure releases, and "
                f"{account.largest_epsilon(0):g} of that is left."
            )
        if cap.selection_delta:
            lines.append(
                f"Of the δ, {cap.selection_delta:g} is kept for selecting items, and "
                f"{account.selection_delta_left:g} of that is left. A call with no catalogue "
                "takes half of its own δ from it."
            )
        return lines

    def _meaning(self) -> list[str]:
        account = self._account
        cap = account.cap
        if not account.charges:
            return ["Nothing has been charged. The first release fixes what this ledger protects."]
        epsilon = cap.epsilon
        factor = (
            f"{rounded_up(math.exp(epsilon)):g} (e to the power ε)"
            if epsilon <= _MOST_TELLING_EPSILON
            else "e to the power ε"
        )
        protected = account.neighbours or "the change that their own tools protect"
        lines = [
            f"The releases together are differentially private for {protected}, with the cap of "
            f"ε = {epsilon:g} and δ = {cap.delta:g}.",
            "Whatever else someone knows, such a change multiplies the chance of any conclusion that "
            f"they draw from all the releases by at most {factor}"
            + ("." if cap.pure else f", and then adds at most {cap.delta:g} (δ)."),
            "The cap holds however the releases were chosen. If their number and their budgets were fixed "
            f"before any result was seen, the spent ε = {rounded_up(account.spent):g} holds too.",
            "The total is the sum of the releases' ε."
            if cap.pure
            else "The total comes from the exact rule for Gaussian noise, and is not a sum of ε.",
            "A run is charged before its noise is drawn, so it is listed even if it then failed.",
        ]
        if account.cost.pure_epsilon and not cap.pure:
            lines.insert(-1, "The ε of the pure releases are then added to it.")
        if epsilon > _MOST_TELLING_EPSILON:
            lines.append("At an ε this large, the guarantee promises very little.")
        return lines

    def _not_covered(self) -> list[str]:
        account = self._account
        lines = []
        if account.neighbours:
            lines.append(_ONE_PERSON if account.neighbours.kind == "person" else _NO_PERSON)
        if len({charge.column for charge in account.charges}) > 1:
            lines.append(_NO_COLUMN)
        if not all(charge.neighbours for charge in account.charges):
            lines.append(_ON_TRUST)
        return [*lines, *_NOT_COVERED]


def _unit(charge: Charge) -> str:
    if charge.column is not None:
        return f"{charge.unit}, each {charge.column!r}"
    return f"{charge.unit}, grouped by person" if charge.grouped else charge.unit or "another tool's"


def _visible(text: str) -> str:
    """Spell out line breaks and control codes, which could forge a row or drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _escaped(text: str) -> str:
    return re.sub(
        r"[\\`*_{}\[\]|~$@]|:(?=[^\d\s])|(?<=www)\.", r"\\\g<0>", html.escape(text, quote=False), flags=re.I
    )
