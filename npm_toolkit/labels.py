"""Which columns plots and the report show, and short labels for long names."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from os.path import commonprefix

import numpy as np

# The rows of a chart or table that fit on a page and can still be read.
MOST_ROWS = 40
_LENGTH = 36
# Names that differ only in the middle keep this many letters of their start, and as many before they differ.
_CONTEXT = 8


def short_labels(names: Iterable[Hashable]) -> dict[Hashable, str]:
    """Return a short label for each name. Different names get different labels."""
    alike = defaultdict(list)
    places = {name: place for place, name in enumerate(names, 1)}
    for name in places:
        alike[_shortened(str(name), _LENGTH)].append(name)
    labels = {}
    for label, group in alike.items():
        start = max(len(commonprefix([str(name) for name in group])) - _CONTEXT, _CONTEXT)  # noqa: RUF071
        for name in group:
            text = str(name)
            is_ambiguous = len(group) > 1 and len(text) > _LENGTH
            rest = _shortened(text[start:], _LENGTH - _CONTEXT)
            labels[name] = f"{text[:_CONTEXT]}…{rest}" if is_ambiguous else label
    counts = Counter(labels.values())
    return {
        name: label if counts[label] == 1 else f"{label} (column {places[name]})"
        for name, label in labels.items()
    }


def _shortened(text: str, length: int) -> str:
    """Cut out the middle, since a level's name ends with what sets it apart."""
    half = length // 2
    return text if len(text) <= length else f"{text[:half]}…{text[1 - half :]}"


def largest(sizes: np.ndarray, most: int = MOST_ROWS) -> np.ndarray:
    """Return the positions of the `most` largest sizes, in rising order of position."""
    return np.sort(np.argsort(-sizes, kind="stable")[:most])


def clearest(centres: np.ndarray, noise: np.ndarray, most: int = MOST_ROWS) -> np.ndarray:
    """Return the positions of the columns in which the centres differ most against their noise, in order."""
    return largest(np.ptp(centres, axis=0) / noise.mean(axis=0).clip(min=np.finfo(np.float32).tiny), most)
