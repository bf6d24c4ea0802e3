"""Which column of a frame or a file holds the user, the item or the rating. Only the names are read.

In a private run, only a column called "user" or "user_id" is protected without being declared.
"""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

from npm_toolkit.data.names import ID, PEOPLE, is_id_name, simplify, words_of

RATING_ROLES = ("user", "item", "rating")

_ITEMS = "item|movie|film|product|book|joke|song|track|article|business"
# Each pattern matches a whole name after `simplify`. Among rivals for a role, the earlier pattern wins.
_ROLE_NAMES = {
    "user": ("user(id)?", f"uid|({PEOPLE})s?({ID})?"),
    "item": ("(item|movie|product)(id)?", f"iid|isbn|asin|sku|({_ITEMS})s?({ID})?"),
    "rating": ("(rating|value|score|star)s?", "overall|grade|(book|user|star)(rating|score)"),
    "source": ("(source|from|fromnode|src)(id|name)?|node1|id1",),
    "target": ("(target|to|tonode|dst)(id|name)?|node2|id2",),
    "node": ("(node|vertex)(id|name)?|name",),
    "label": ("(label|cluster|class|group)(id|name)?",),
}
_AMOUNTS = "qty|quantity|weight|count|playcount"
_EVENTS = "click|play|view|visit|purchase|listen|event"
_COUNT = rf"\d+|(n|num|{_AMOUNTS}|{_EVENTS})s?"
# A column whose name ends in one of these words does not get the role by its position.
_OTHER_THINGS = {
    "user": f"(n|{_AMOUNTS}|{_EVENTS}|amount|price|{_ITEMS}|title|time|day|week|month|year)s?",
    "item": f"({_AMOUNTS}|amount|price)s?",
}


@dataclass(frozen=True)
class Roles:
    """The position and the name of each role's column, user first."""

    positions: tuple[int, ...]
    names: tuple[str, ...]


def says_time(name: str) -> bool:
    """Say whether a name is that of a point in time. "watch_time" is a length of time, and so is not."""
    words = words_of(name) or [""]
    moment = r"(unix|date|review|rating|event|created?|updated?|click|order|purchase|unixreview)?time"
    return (
        words[0] in ("date", "timestamp")
        or words[-1] in ("date", "timestamp", "tstamp", "ts", "at")
        or bool(re.fullmatch(moment, simplify(name)))
    )


def role_of(name: str, roles: Sequence[str] = RATING_ROLES) -> str | None:
    """Return the role that a name is known for, if any."""
    return next((role for role in roles if re.fullmatch("|".join(_ROLE_NAMES[role]), simplify(name))), None)


def find_roles(names: Sequence[str], roles: Sequence[str], *, private: bool = False) -> Roles | None:
    """Go by name, and give the roles left over to the columns left over, in order. None if ambiguous."""
    claims = {role: _claims(names, role) for role in roles}
    if private and "user" in roles:
        claims["user"] = _matching(names, _ROLE_NAMES["user"][0])
        if not claims["user"]:
            return None
    if any(len(found) > 1 for found in claims.values()):
        return None
    placed = {role: found[0] for role, found in claims.items() if found}
    unplaced = [role for role in roles if role not in placed]
    spare = [at for at, name in enumerate(names) if at not in placed.values() and not says_time(name)]
    if "rating" not in roles:
        spare = [at for at in spare if role_of(names[at]) != "rating"]
    if unplaced and len(spare) != len(unplaced):
        return None
    for role, at in zip(unplaced, spare, strict=False):
        last_word = "".join(words_of(names[at])[-1:])
        is_other = role in _OTHER_THINGS and re.fullmatch(_OTHER_THINGS[role], last_word)
        if is_other or role_of(names[at], roles) or (role == "rating" and is_id_name(names[at])):
            return None
        placed[role] = at
    return _roles(names, [placed[role] for role in roles])


def rating_roles(
    names: Sequence[Hashable], columns: Sequence[Hashable] | None = None, *, private: bool = False
) -> Roles:
    """Find the user, item and rating among a frame's column labels, or take them from `columns`.

    Examples
    --------
    >>> rating_roles(["asin", "reviewerID", "overall"]).names
    ('reviewerID', 'asin', 'overall')
    """
    if columns is not None:
        return _declared(list(names), columns, sizes=(3,))
    if roles := find_roles(list(map(str, names)), RATING_ROLES, private=private):
        return roles
    raise _undeclared(list(names), RATING_ROLES, private)


def event_roles(
    names: Sequence[Hashable], columns: Sequence[Hashable] | None = None, *, private: bool = False
) -> Roles:
    """Find the user and the item, and then the count or rating if there is one. A time is neither.

    Examples
    --------
    >>> event_roles(["timestamp", "movieId", "userId"]).names
    ('userId', 'movieId')
    """
    if columns is not None:
        return _declared(list(names), columns, sizes=(2, 3))
    text = list(map(str, names))
    three = find_roles(text, RATING_ROLES, private=private)
    if three and _holds_amounts(three.names[2]):
        return three
    if roles := find_roles(text, RATING_ROLES[:2], private=private) or three:
        return _roles(text, roles.positions[:2])
    raise _undeclared(list(names), RATING_ROLES[:2], private)


def names_count(name: str) -> bool:
    """Say whether a column beside the user and the item would be read as their count or rating."""
    pair = RATING_ROLES[:2]
    return role_of(name) not in pair and len(event_roles([*pair, name]).positions) == 3


def _matching(names: Sequence[str], pattern: str) -> list[int]:
    return [at for at, name in enumerate(names) if re.fullmatch(pattern, simplify(name))]


def _claims(names: Sequence[str], role: str) -> list[int]:
    return next(filter(None, (_matching(names, pattern) for pattern in _ROLE_NAMES[role])), [])


def _holds_amounts(name: str) -> bool:
    """Any other third column, such as the kind of event or a device, says nothing of how often."""
    return role_of(name) == "rating" or any(re.fullmatch(_COUNT, word) for word in words_of(name)[-1:])


def _roles(labels: Sequence[Hashable], positions: Sequence[int]) -> Roles:
    return Roles(tuple(positions), tuple(str(labels[at]) for at in positions))


def _undeclared(labels: list[Hashable], roles: Sequence[str], private: bool) -> ValueError:
    likely = find_roles(list(map(str, labels)), roles) if private else None
    if likely is None:
        return ValueError(
            f"Cannot tell the {' and the '.join(roles)} among the columns {_shown(labels)}. "
            f"Pass columns=({', '.join(roles)}) with their labels, or frame.to_numpy() for a wide table."
        )
    columns = tuple(labels[at] for at in likely.positions)
    return ValueError(
        f"Say who is protected. If it is {columns[0]!r}, and ids in {columns[1]!r} may be published, "
        f"pass columns={columns!r}."
    )


def _declared(labels: list[Hashable], columns: Sequence[Hashable], sizes: tuple[int, ...]) -> Roles:
    ordered = isinstance(columns, Iterable) and not isinstance(columns, str | bytes | set | frozenset | dict)
    if not ordered or len(wanted := list(columns)) not in sizes:
        raise ValueError(
            f"columns is {columns!r}. Pass {' or '.join(map(str, sizes))} labels in order: "
            "columns=(user, item, rating)."
        )
    positions = [_position(labels, label) for label in wanted]
    if len(set(positions)) < len(positions):
        raise ValueError(
            f"columns={columns!r} names one column twice. Give the user, the item and the rating."
        )
    return _roles(labels, positions)


def _position(labels: list[Hashable], label: Hashable) -> int:
    if isinstance(label, Hashable) and not isinstance(label, bool):
        found = [at for at, other in enumerate(labels) if other in {label}]
        if len(found) == 1:
            return found[0]
        if not found and isinstance(label, Integral) and 0 <= int(label) < len(labels):
            return int(label)
    raise ValueError(
        f"ratings has no single column {label!r} among {_shown(labels)}. "
        f"Give columns= labels of the frame, or positions from 0 to {len(labels) - 1}."
    )


def _shown(labels: list[Hashable]) -> str:
    return f"[{', '.join(map(repr, labels[:8]))}{', ...' if len(labels) > 8 else ''}]"
