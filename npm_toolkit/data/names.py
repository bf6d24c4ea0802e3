"""Which columns are named as ids. A name may leave a column out or stop a run, and never protects anyone."""

import re
from collections.abc import Iterable
from typing import Any

import pyarrow.compute as pc

from npm_toolkit.data.cells import column_ids

PEOPLE = "user|customer|person|member|reviewer|rater|respondent|listener|visitor"
_SUBJECTS = "patient|participant|subject|u?subj|student|pupil|employee|worker|client|household"
ID = "ids?|uuid|guid|no|nr|num|number|code|key|name"
_BARE_IDS = "user|person|respondent|member|customer|reviewer|rater"
_PERSON_ID = rf"({PEOPLE}|{_SUBJECTS})({ID})|{_BARE_IDS}|id(code|no|num|number)?|(u|p|hh|case)id"
_ROW_LABEL = r"seqn|(sample|record|row|case|serial|study)(id|no|nr|num|number)"
# These repeat among different people: namesakes, and row numbers that start anew in each piece of a table.
_LOOSE_LABEL = "name|index|row|unnamed0|indexlevel0"
_ID_WORDS = {"id", "uuid", "guid"}
# Ordinary words that end in "id". Mistaking a word for an id costs the user a flag, while mistaking an id for
# a word costs privacy. So a prefix is allowed only before endings that no noun + "id" is likely to spell:
# "uricacid" is a word, and "arrivalid" is an id.
_NOT_IDS = (
    ".*(paid|acid|fluid|liquid|covid|hybrid|morbid|carotid|thyroid|steroid|opioid|enoid|(?<![cs])lipid)"
    "|(is|has|in|un|non|not|on|off)?(valid|solid|grid|humid|rapid|rigid|arid|void|aid|bid|kid)"
    "|(medica|ra|sa|afra|ma|tim|viv|orch|squ|madr|dav|pyram)id"
    "|(av|andr|fibr|sigm|centr|typh|amyl|alkal|myel|lymph|dipl|cannabin|flavon|paran|rheumat)oid"
)
_FIELD_TYPE = re.compile(r":(token|float)(_seq)?$")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


def words_of(name: str) -> list[str]:
    """Split a column name into lower-case words."""
    return re.findall(r"[^\W\d_]+|\d+", _CAMEL_HUMP.sub(" ", _FIELD_TYPE.sub("", name)).casefold())


def simplify(name: str) -> str:
    """Fold a column name, so that "User ID", "userId" and "user_id:token" agree."""
    return "".join(words_of(name))


def is_id_name(name: str) -> bool:
    """Say whether a column is named as one that labels rows, and so is not data.

    Examples
    --------
    >>> [is_id_name(name) for name in ("PatientID", "sample_id", "Unnamed: 0", "lipid", "customers")]
    [True, True, True, False, False]
    """
    words = words_of(name)
    has_id_word = bool(_ID_WORDS & {*words[:1], *words[-1:]})
    return has_id_word or bool(re.fullmatch(f"{_PERSON_ID}|{_ROW_LABEL}|{_LOOSE_LABEL}", simplify(name)))


def names_person(name: str) -> bool:
    """Say whether a column is named as a person's id."""
    pattern = f"{_PERSON_ID}|.*({PEOPLE}|{_SUBJECTS})id|patient|participant|subject|seqn"
    return bool(re.fullmatch(pattern, simplify(name)))


def possible_ids(names: Iterable[Any]) -> list[str]:
    """Return the names that could be ids of people, the likeliest first.

    These only stop a run, so more names count than in `is_id_name`, which leaves a column out.

    Examples
    --------
    >>> possible_ids(["SITEID", "lipid", "is_valid", "index", "id_hash", "USUBJID"])
    ['USUBJID', 'SITEID', 'id_hash']
    """

    def is_possible(name: str) -> bool:
        words = words_of(name) or [""]
        ends_in_id = words[-1].endswith("id") and not re.fullmatch(_NOT_IDS, words[-1])
        is_label = re.fullmatch(_ROW_LABEL, simplify(name))
        return bool(ends_in_id or is_label or _ID_WORDS.intersection(words) or names_person(name))

    found = (name for name in names if isinstance(name, str) and is_possible(name))
    return sorted(found, key=lambda name: (not names_person(name), name))


def refuse_repeated_people(name: str, column: Any) -> None:
    """Stop a run that would protect single rows, if the ids in this column repeat."""
    ids = column_ids(name, column).drop_null()
    if (most := pc.max(pc.value_counts(ids).field("counts")).as_py() or 0) > 1:
        raise ValueError(
            f"Ids repeat in column {name!r}, up to {most:,} times, and this run would protect single rows. "
            f"To protect all of a person's rows, pass groups={name!r} (--person-column {name!r}), "
            "or the column that holds the people. "
            "If each row is its own person, pass groups=False (--person-column none)."
        )
