"""The public receipt: a handle's claim in plain words, and as plain data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from decimal import ROUND_CEILING, Context
from itertools import pairwise
from textwrap import indent
from typing import TYPE_CHECKING, Any

from npm_toolkit.notices import printable
from npm_toolkit.privacy.accounting import DIGITS, ROUNDING, Cost
from npm_toolkit.privacy.receipt import Claim, Release, check_combinable
from npm_toolkit.privacy.units import Edge, Entry, Row, Spectral, Unit, User

if TYPE_CHECKING:
    from npm_toolkit.privacy.handle import Handle

_UNITS = {unit.__name__: unit for unit in (Row, Entry, Edge, Spectral, User)}
_GROUPED_CAVEAT = (
    "The columns are public. The rows with one id in groups are one person, and all people count equally."
)
_CAVEATS = {
    Row: "The columns are public. A person with several rows is protected less.",
    Edge: "One edge is protected, not a person with all of their edges. The nodes are public.",
    Spectral: "The shape, and so the rows and columns, is public.",
    User: "A user's own predictions use their history, and are for that user alone.",
}


@dataclass(frozen=True)
class Receipt(Claim):
    """The guarantee of one call, and each release made under it. Print it for a plain statement.

    Attributes
    ----------
    unit : Row, Entry, Edge, Spectral or User
    epsilon, delta : float
    seeded : bool
        If true, the noise of this call or of `earlier` can be reproduced, and the guarantee does not hold.
    releases : tuple of Release
    selection_delta : float
        The part of `delta` set aside for selecting items.
    notes : tuple of str
    protected_column : str or None
        The column that stood for the person, where a table has one.
    grouped : bool
        Whether all the rows of a person were protected together.
    mu, rho : float or None
        The μ of Gaussian and the ρ of zero-concentrated differential privacy, where they hold.
    earlier : Receipt or None
        That of an earlier release which this one contains. Its cost comes on top of `epsilon`, `delta`,
        `mu` and `rho`.
    cost : Cost or None
        What a ledger is charged for the call, or for all `parts`: a ``pure_epsilon``, a ``mu`` and a
        ``selection_delta``.
    ledger_id, charge_number, charge_id : str, int and str, or None
        The ledger that was charged, and the charge. Both ids are random.
    parts : tuple of Receipt
        Those of the single calls that `combine` joined into this one, in one step or in several. `epsilon`
        and `delta` cover them all.
    same_people : bool or None
        What the last `combine` was told.
    apart : tuple of tuple of int
        What the guarantee assumes. (0, 2, 3) says that nobody is in both ``parts[0:2]`` and ``parts[2:3]``.
    """

    # The name that pickles use, which no move of the code changes.
    __module__ = "npm_toolkit"

    earlier: "Receipt | None" = None

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_dict, (self.to_dict(),)

    def __repr__(self) -> str:
        return f"<Receipt: {self.headline}, for {self.neighbours}>"

    @property
    def headline(self) -> str:
        """The guarantee in a few words."""
        return "seeded, NOT private" if self.seeded else printable(self._budget())

    def _budget(self) -> str:
        return f"ε = {rounded_up(self.epsilon, 6):g}, δ = {rounded_up(self.delta, 6):g}"

    def _accounting(self) -> list[str]:
        measures = {"μ = {:g} (Gaussian DP)": self.mu, "ρ = {:g} (zero-concentrated DP)": self.rho}
        stated = [form.format(rounded_up(value)) for form, value in measures.items() if value]
        lines = [f"In other terms: {', '.join(stated)}."] if stated else []
        if self.ledger_id:
            lines.append(f"It is charge {self.charge_number} of the ledger {self.ledger_id}.")
        return lines

    def _spending(self) -> list[str]:
        if self.parts:
            return self._combination()
        counts = Counter(release.name for release in self.releases)
        shares = {name: sum(each.share for each in self.releases if each.name == name) for name in counts}
        spent = (f"{name}{f' ×{n}' if n > 1 else ''} {100 * shares[name]:.3g}%" for name, n in counts.items())
        return [f"Budget spent on: {', '.join(spent)}."]

    def _combination(self) -> list[str]:
        lines = [f"It combines {len(self.parts)} releases. The budget above is that of all together."]
        for number, part in enumerate(self.parts, 1):
            column = "" if part.protected_column is None else f", for each {part.protected_column!r}"
            charge = f", charge {part.charge_number} of the ledger {part.ledger_id}" if part.ledger_id else ""
            lines.append(f"    {number}. {part.headline}{column}{charge}")
        for cuts in self.apart:
            sites = [
                f"{start + 1} to {end}" if end > start + 1 else f"{end}" for start, end in pairwise(cuts)
            ]
            which = "them" if len(sites) == len(self.parts) else f"these: {'; '.join(sites)}"
            lines.append(
                f"It assumes that nobody is in two of {which}. Anyone who is in two is protected less."
            )
        return [*lines, *dict.fromkeys(note for part in self.parts for note in part.notes)]

    def __str__(self) -> str:
        budget = self._budget()
        column = self.protected_column
        lines = [
            f"NOT PRIVATE: this run was seeded. Without a seed it would have {budget}."
            if self.seeded
            else f"Differentially private with {budget}.",
            f"Protects: {self.neighbours}. {_GROUPED_CAVEAT if self.grouped else caveat(self.unit)}",
            *([f"Each value of the column {column!r} stood for one person."] if column is not None else []),
            *self._accounting(),
            *self._spending(),
            *self.notes,
        ]
        if self.earlier:
            lines.append("It contains an earlier release, whose cost comes on top:")
            lines.append(indent(str(self.earlier), "    "))
        return printable("\n".join(lines))

    def to_dict(self) -> dict[str, Any]:
        """Return the receipt as plain data for JSON.

        Returns
        -------
        dict
        """
        unit = {"kind": type(self.unit).__name__, **asdict(self.unit)}
        return vars(self) | {
            "unit": unit,
            "releases": tuple(map(asdict, self.releases)),
            "cost": self.cost and asdict(self.cost),
            "earlier": self.earlier and self.earlier.to_dict(),
            "parts": [part.to_dict() for part in self.parts],
            "mu": self.mu,
            "rho": self.rho,
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Receipt":
        """Rebuild a receipt.

        Parameters
        ----------
        data : dict
            What `to_dict` returned.

        Returns
        -------
        Receipt
        """
        unit = dict(data["unit"])
        rebuilt: dict[str, Any] = {
            "unit": _UNITS[unit.pop("kind")](**unit),
            "releases": tuple(Release(**release) for release in data["releases"]),
            "notes": tuple(data["notes"]),
            "earlier": cls.from_dict(data["earlier"]) if data.get("earlier") else None,
            "parts": tuple(cls.from_dict(part) for part in data.get("parts", ())),
            "apart": tuple(map(tuple, data.get("apart", ()))),
            "cost": Cost(**data["cost"]) if data.get("cost") else None,
        }
        stored = {name: value for name, value in data.items() if name not in ("mu", "rho")}
        receipt = cls(**(stored | rebuilt))
        if receipt.parts and not receipt.cost:
            # A combination that was stored without its cost may have combinations among its parts.
            flat = cls._joined(receipt.parts, bool(receipt.same_people))
            return replace(receipt, cost=flat.cost, parts=flat.parts, apart=flat.apart)
        return receipt


def receipt_of(handle: "Handle[Any]", *notes: str) -> Receipt:
    """Return the receipt for all that a handle and its views have released."""
    return Receipt(**vars(handle.claim(*notes)))


def combined_receipt(receipts: Sequence[Receipt], *, same_people: bool) -> Receipt:
    """Return the receipt of a result that is computed from several releases, and from nothing else."""
    if len(receipts) == 1:
        return receipts[0]
    check_combinable(receipts, same_people)
    return Receipt._joined(receipts, same_people)  # noqa: SLF001


def rounded_up(value: float, digits: int = DIGITS) -> float:
    """Round a privacy loss for display, never to less than it is."""
    ceiling = Context(prec=digits, rounding=ROUND_CEILING)
    return float(ceiling.create_decimal_from_float(value * (1 - ROUNDING)))


def caveat(unit: Unit) -> str:
    """Say what a unit does not protect."""
    if isinstance(unit, Entry):
        protected = "edge" if unit.symmetric else "attribute"
        return f"One {protected} is protected, not a person. {_CAVEATS[Spectral]}"
    return _CAVEATS[type(unit)]
