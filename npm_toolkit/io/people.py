"""Notice a table in which one person has several rows."""

import logging
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from npm_toolkit.data.roles import ROW_ID_NAMES, simplify
from npm_toolkit.io.shown import shown

log = logging.getLogger(__name__)

# What surveys call a person's or a household's number.
_SURVEY_ID = re.compile(r"id(code|no|num|number)|(p|hh|case|household)id")


def names_people(name: str) -> bool:
    return simplify(name) in ROW_ID_NAMES or bool(_SURVEY_ID.fullmatch(simplify(name)))


def report_repeats(name: str, ids: Any) -> None:
    """Tell the curator if these ids repeat, in a run that protects single rows."""
    counts = pc.value_counts(ids.cast(pa.large_string())).field("counts")
    if len(counts) < len(ids):
        log.warning(
            'Warning: Ids repeat in column "%s", up to %s times, and this run protects single rows. '
            "To protect all of a person's rows together, pass --person-column.",
            shown(name),
            f"{pc.max(counts).as_py():,}",
        )
