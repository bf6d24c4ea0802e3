"""Which column holds the user, the item and the rating, from the names alone. Frames and files share it."""

import re
import warnings
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from npm_toolkit.notices import GuessedColumnWarning

RATING_ROLES = ("user", "item", "rating")


def _set(words: str, *endings: str) -> frozenset[str]:
    return frozenset(word + ending for word in words.split() for ending in ("", *endings))


_USERS = "user customer person member reviewer rater respondent"
_ITEMS = "item movie film product book joke song article"

# Whole names, after `simplify`. They outrank any name that is read by its words.
WHOLE_NAMES = {
    "user": _set(_USERS, "id", "name") | {"uid"},
    "item": _set(_ITEMS, "id", "name") | {"iid", "isbn", "asin"},
    "rating": _set("rating ratings score stars value bookrating"),
    "source": _set("source from fromnode src", "id", "name") | {"node1", "id1"},
    "target": _set("target to tonode dst", "id", "name") | {"node2", "id2"},
    "node": _set("node vertex", "id", "name") | {"name"},
    "label": _set("label cluster class group", "id", "name"),
}
# Whole names for the column that labels the rows of a grid.
ROW_ID_NAMES = WHOLE_NAMES["user"] | {"id", "name", "index", "row", "unnamed0", "indexlevel0"}
# The commonest names, which outrank all others.
_USUAL_NAMES = {
    "user": _set("user customer", "id") | {"users", "uid"},
    "item": _set("item movie product", "id") | {"items", "iid"},
    "rating": _set("rating value", "s") | {"score", "stars"},
}

# These people may also be what is rated, as in "judge, student, score".
_SUBJECTS = _set("patient student pupil learner participant employee")
_NOUNS = {
    "user": _set(
        f"{_USERS} uid usr cust people listener visitor viewer reader buyer shopper purchaser consumer "
        "client subscriber guest voter critic judge grader annotator"
    )
    | _SUBJECTS,
    "item": _set(
        f"{_ITEMS} iid isbn asin sku track artist album business anime manga game video recipe restaurant "
        "hotel venue poi listing beer wine course question app podcast episode news drug"
    ),
    "rating": _set("rating score stars overall grade"),
}
_RECORDS = _set("subject sample record row case household account serial")
_ROLE_OF = {noun: role for role, nouns in _NOUNS.items() for noun in nouns}
_ID_WORDS = _set("id key code no nr num number idx index uuid guid hash token identifier", "s")
_NAME_WORDS = _set("name title login email handle nickname", "s")
# After these, a noun is a statistic ("avg_rating") or someone on the receiving end ("rated_user_id").
_STATISTICS = _set("n num number count total avg average mean median min max")
_RECEIVERS = _set("rated target to other friend followed")
_COUNTS = _set("count click play playcount view visit purchase listen event weight n num quantity qty", "s")
_STAMPS = _set("timestamp tstamp stamp ts datetime unixtime at")
# Any other kind of time, such as "watch_time", may be a length of time and so a rating.
_MOMENTS = _set("unix date review rating event create created update updated click order purchase")

_FIELD_TYPE = re.compile(r":(token|float)(_seq)?$")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_RUN_TOGETHER = re.compile(
    f"({'|'.join(sorted(_ROLE_OF))})({'|'.join(sorted(_ID_WORDS | _NAME_WORDS | _NOUNS['rating']))})"
)
# A list, because "lipid" and "paid" end the same way.
_RUN_TOGETHER_ID = re.compile(f"id(code|no|num|number)|(p|hh|{'|'.join(sorted(_RECORDS))})id")


@dataclass(frozen=True)
class Roles:
    """The columns of each role, user first. `guessed` says that no name settled which one is the user."""

    positions: tuple[int, ...]
    names: tuple[str, ...]
    guessed: bool = False

    def warn_if_guessed(self, stacklevel: int, option: str = "columns=(user, item, rating)") -> None:
        """Warn that who is protected is a guess. `stacklevel` counts from the caller, as in `warn`."""
        if self.guessed:
            warnings.warn(
                f'The names do not settle which column holds the people, so "{self.names[0]}" is protected '
                f'and ids in "{self.names[1]}" may be published. Pass {option} to confirm or change that.',
                GuessedColumnWarning,
                stacklevel=stacklevel + 1,
            )


@dataclass(frozen=True)
class Meaning:
    """What one name says.

    `role` is what the column holds, and among rivals the lowest `rank` wins. `about` has every role that
    the name mentions: "user_age" is about the user, and has no role.
    """

    role: str | None = None
    noun: str = ""
    form: Literal["bare", "plural", "id", "name"] = "bare"
    rank: int = 0
    about: frozenset[str] = frozenset()


def rating_roles(names: Sequence[Hashable], columns: Sequence[Hashable] | None = None) -> Roles:
    """Find the user, item and rating among a frame's column labels, or take them from `columns`.

    Examples
    --------
    >>> rating_roles(["asin", "reviewerID", "overall"]).names
    ('reviewerID', 'asin', 'overall')
    """
    labels = list(names)
    if columns is not None:
        positions = _pinned(labels, columns)
        return Roles(positions, tuple(str(labels[at]) for at in positions))
    if roles := find_roles([str(label) for label in labels], RATING_ROLES):
        return roles
    raise ValueError(
        f"Cannot tell the user, item and rating among the columns {_shown(labels)} of ratings. "
        "Pass columns=(user, item, rating) with their labels, or frame.to_numpy() for a wide table."
    )


def event_roles(names: Sequence[Hashable], columns: Sequence[Hashable] | None = None) -> Roles:
    """Find the user and the item, and then the count or rating if there is one. A time is neither.

    Examples
    --------
    >>> event_roles(["timestamp", "movieId", "userId"]).names
    ('userId', 'movieId')
    """
    labels = list(names)
    if columns is not None:
        positions = _pinned(labels, columns, sizes=(2, 3))
        return Roles(positions, tuple(str(labels[at]) for at in positions))
    text = [str(label) for label in labels]
    three = find_roles(text, RATING_ROLES)
    if three and (meaning(three.names[2]).role == "rating" or _may_count(three.names[2])):
        return three
    if roles := find_roles(text, RATING_ROLES[:2]) or three:
        return Roles(roles.positions[:2], roles.names[:2], roles.guessed)
    raise ValueError(
        f"Cannot tell the user and the item among the columns {_shown(labels)} of events. "
        "Pass columns=(user, item) or columns=(user, item, count) with their labels."
    )


def _may_count(name: str) -> bool:
    """Any other third column, such as the kind of event or a device, says nothing of how often."""
    parts = words(name)
    return all(map(str.isdigit, parts)) or parts[0] == "column" or bool(_COUNTS & set(parts))


def find_roles(names: Sequence[str], roles: Sequence[str]) -> Roles | None:
    """Go by name, and give the roles left over to the columns left over, in order. None if ambiguous."""
    meanings = [meaning(name, roles) for name in names]
    if len(names) == 3 and meanings[2].form == "plural" and all(m.role != "rating" for m in meanings):
        # As in "shop, day, customers", this is a count.
        meanings[2] = Meaning()
    best = {role: _best(meanings, role) for role in roles}
    if any(len(found) > 1 for found in best.values()):
        return None
    named = {role: found[0] for role, found in best.items() if found}
    missing = [role for role in roles if role not in named]
    spare = [at for at in range(len(names)) if at not in named.values()]
    if len(spare) > len(missing):
        spare = [at for at in spare if not says_time(names[at]) and meanings[at].role != "rating"]
    if missing and len(spare) != len(missing):
        return None
    placed = dict(zip(missing, spare, strict=False))
    positions = tuple((named | placed)[role] for role in roles)
    in_order = list(positions) == sorted(positions)
    chosen = {role: meanings[at] for role, at in named.items()}
    if not all(_may_hold(role, names[at], meanings[at], chosen, in_order) for role, at in placed.items()):
        return None
    people = {m.noun for m in meanings if m.role == "user" and m.form in ("bare", "id")}
    guessed = "user" in placed or len(people) > 1
    return Roles(positions, tuple(names[at] for at in positions), guessed)


def meaning(name: str, roles: Sequence[str] = RATING_ROLES) -> Meaning:
    """Read a name by its last noun: "listener_user_id" is a user, and "product_user_score" a rating."""
    whole = simplify(_FIELD_TYPE.sub("", name))
    if "user" not in roles:
        return Meaning(next((role for role in roles if whole in WHOLE_NAMES[role]), None))
    stem, form = _stem(name)
    nouns = [_singular(word) for word in stem]
    noun, qualifiers = (nouns[-1] if nouns else ""), set(nouns[:-1])
    for rank, known in enumerate((_USUAL_NAMES, WHOLE_NAMES)):
        for role in RATING_ROLES:
            if whole in known[role]:
                return Meaning(role, noun, form, rank, frozenset({role}))
    if qualifiers & (_STATISTICS | _RECEIVERS) and _ROLE_OF.get(noun) != "item":
        return Meaning(form=form)
    about = frozenset(_ROLE_OF[word] for word in nouns if word in _ROLE_OF)
    if _ROLE_OF.get(noun) == "rating" or (noun == "value" and "rating" in qualifiers):
        return Meaning("rating" if form == "bare" else None, noun, form, 2, about)
    # With no word for an id, a qualified noun may be a flag, such as "verified_buyer".
    if noun not in _ROLE_OF or (qualifiers and form == "bare"):
        return Meaning(form=form, about=about)
    rank = 4 if form == "name" else 3 if qualifiers or noun in _SUBJECTS else 2
    return Meaning(_ROLE_OF[noun], noun, "plural" if form == "bare" and stem != nouns else form, rank, about)


def simplify(name: str) -> str:
    """Fold a column name, so that "User ID", "userId" and "user_id" agree."""
    return re.sub(r"[\W_]+", "", name.casefold())


def words(name: str) -> list[str]:
    """Split a name into words in lower case.

    Examples
    --------
    >>> words("reviewerID"), words("userid"), words("item_id:token")
    (['reviewer', 'id'], ['user', 'id'], ['item', 'id'])
    """
    found: list[str] = []
    for word in re.findall(r"[^\W\d_]+|\d+", _CAMEL_HUMP.sub(" ", _FIELD_TYPE.sub("", name)).casefold()):
        found += joined.groups() if (joined := _RUN_TOGETHER.fullmatch(word)) else [word]
    return found


def says_id(name: str) -> bool:
    parts = words(name)
    return bool({"id", "ids", "uuid", "guid"} & {*parts[:1], *parts[-1:]})


def is_row_id(name: str) -> bool:
    """Say whether a name is that of a column which labels rows, and so is not data.

    Examples
    --------
    >>> [is_row_id(name) for name in ("PatientID", "sample_id", "Unnamed: 0", "lipid", "customers")]
    [True, True, True, False, False]
    """
    whole = simplify(name)
    if whole in ROW_ID_NAMES or _RUN_TOGETHER_ID.fullmatch(whole) or says_id(name):
        return True
    # "patient_no" is an id, and "patient_age" and "number_of_patients" are not.
    stem, form = _stem(name)
    return form != "bare" and len(stem) == 1 and stem[0] in _NOUNS["user"] | _RECORDS


def says_time(name: str) -> bool:
    """Say whether a name is that of a point in time."""
    *before, last = words(name) or [""]
    if last == "time":
        return not before or before[-1] in _MOMENTS
    return last in _STAMPS or bool({"date", "timestamp"} & {*before[:1], last})


def _stem(name: str) -> tuple[list[str], Literal["bare", "id", "name"]]:
    """Return a name's words without those for an id or a name, and which of these it had."""
    stem = words(name)
    if stem[1:] and stem[0] == "id":
        return stem[1:], "id"
    endings = set()
    while stem and stem[-1] in _ID_WORDS | _NAME_WORDS:
        endings.add(stem.pop())
    return stem, "name" if endings & _NAME_WORDS else "id" if endings else "bare"


def _singular(word: str) -> str:
    forms = (word, word.removesuffix("s"), word.removesuffix("es"))
    return next((form for form in forms if form in _ROLE_OF), word)


def _best(meanings: list[Meaning], role: str) -> list[int]:
    """Return the columns with the best claim to a role. An id beats a name for the same thing."""
    rank = min((m.rank for m in meanings if m.role == role), default=0)
    rivals = {at: m for at, m in enumerate(meanings) if m.role == role and m.rank == rank}
    rivals = {at: m for at, m in rivals.items() if m.form != "name"} or rivals
    with_id = {m.noun for m in rivals.values() if m.form == "id"}
    return [at for at, m in rivals.items() if m.form == "id" or m.noun not in with_id]


def _may_hold(role: str, name: str, says: Meaning, chosen: dict[str, Meaning], in_order: bool) -> bool:
    """Say whether position may give a column a role, or whether its name speaks against that."""
    if says_time(name):
        # A person's readings by date are a matrix too.
        return role == "item" and in_order and words(name)[-1] not in _STAMPS
    if says.role:
        # It lost to a better name, and may be another spelling of that column.
        if (
            not in_order
            or says.form == "name"
            or (says.role in chosen and says.noun == chosen[says.role].noun)
        ):
            return False
        if role == "rating":
            return says.form != "id"
        return says.role != "user" or says.noun in _SUBJECTS
    if role == "rating":
        return not says_id(name)
    if role == "item":
        return "user" not in says.about or "item" in says.about
    return says.about != {"item"} or "item" in chosen


def _pinned(
    labels: list[Hashable], columns: Sequence[Hashable], sizes: tuple[int, ...] = (3,)
) -> tuple[int, ...]:
    ordered = isinstance(columns, Iterable) and not isinstance(columns, str | bytes | set | frozenset | dict)
    if not ordered or len(wanted := list(columns)) not in sizes:
        raise ValueError(
            f"columns is {columns!r}. Pass {'two or ' * (2 in sizes)}three labels in order: "
            "columns=(user, item, rating)."
        )
    positions = tuple(_position(labels, label) for label in wanted)
    if len(set(positions)) < len(positions):
        raise ValueError(
            f"columns={columns!r} names one column twice. Give the user, the item and the rating."
        )
    return positions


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
