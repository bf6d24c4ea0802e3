"""The items of a private model: a public catalogue, or those that a private selection keeps."""

import warnings
from typing import Any, TypeVar

import pandas as pd

from npm_toolkit.data.ratings.ids import Ids, encode
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.users import ProtectedUsers
from npm_toolkit.reading.rating_input import matrix_columns

# Clipping bounds a user's effect, not this cap, and the selection threshold grows only with its logarithm.
MAX_ITEMS_PER_USER = 1000
# Without a catalogue, selection takes this share of the budget.
SELECTION_SHARE = 0.3
# The share of the items' counts, and of other counts and moments beside a larger release.
COUNTS_SHARE = 0.06
# An item weighs its count to this power, half of what suits exact counts: rare items are mostly noise.
WEIGHT_EXPONENT = -0.2
CATALOGUE_ADVICE = "A public catalogue of items would help: it keeps every item and saves budget."

Users = TypeVar("Users", bound=ProtectedUsers)


def public_catalogue(data: Any, items: Any) -> Ids | None:
    """Return the caller's `items`, or the columns if `data` is a matrix."""
    if items is not None and not pd.api.types.is_list_like(items):
        raise TypeError(f"items must be a sequence of item ids, not {items!r}.")
    catalogue = matrix_columns(data) if items is None else encode(items, "items")[0]
    if catalogue is not None and not len(catalogue):
        raise ValueError("items is empty. List the catalogue, or leave items out to select them privately.")
    return catalogue


def catalogued(users: Users, catalogue: Ids | None, listed: bool) -> tuple[Users, Noisy | None, str]:
    """Select the items if there is no catalogue. Return the users, any counts released, and a note."""
    if catalogue is not None:
        return users, None, "The catalogue is public." if listed else "The columns are public."
    users, counts = users.select_items(SELECTION_SHARE)
    if not len(users.catalogue):
        message = f"No item had enough users to be selected. {CATALOGUE_ADVICE}"
        warnings.warn(message, MostlyNoiseWarning, stacklevel=3)
    return users, counts, f"{len(users.catalogue):,} items were selected privately. {CATALOGUE_ADVICE}"
