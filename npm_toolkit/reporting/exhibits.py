"""The tables and charts of a report, as plain data of bounded size. The template draws each kind."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from rich.cells import cell_len

from npm_toolkit.labels import MOST_ROWS, largest, short_labels
from npm_toolkit.tensors import is_tensor, to_numpy

Exhibit = dict[str, Any]

# The panels that fit across a printed page.
MOST_PANELS = 6
# The loading plot's radius, and the size of a letter in it, in pixels.
_RADIUS = 170
_LETTER_WIDTH = 6.5
_LETTER_HEIGHT = 11


def number(value: Any) -> str:
    """Give a float three significant digits, or all of those before the point. The rest is shown as it is."""
    if not isinstance(value, float | np.floating):
        return str(value)
    if np.isinf(value):
        return "∞" if value > 0 else "−∞"
    return format(value, ",.0f" if 99.95 <= abs(float(value)) < 1e9 else "z#.3g").replace("-", "−")


def table(columns: dict[str, Any]) -> Exhibit:
    """Show the first rows of these columns. One that is None, as the result lacks it, is left out."""
    known = {name: values for name, values in columns.items() if values is not None}
    frame = pd.DataFrame({name: to_numpy(each) if is_tensor(each) else each for name, each in known.items()})
    return {
        "kind": "table",
        "head": list(frame),
        "rows": list(frame.head(MOST_ROWS).itertuples(index=False)),
        "note": f"The first {MOST_ROWS} of {len(frame):,} rows." if len(frame) > MOST_ROWS else "",
    }


def scree(label: str, values: Any, errors: Any, floor: float, kept: int) -> Exhibit:
    """Place values by rank, with heights as fractions of the axis. The first `kept` are filled."""
    values = to_numpy(values)[:MOST_ROWS]
    reach = 0 if errors is None else 2 * to_numpy(errors)[:MOST_ROWS]
    highest = max((values + reach).max(), floor) or 1.0
    steps = 10 ** np.floor(np.log10(highest)) * np.array([0.2, 0.5, 1, 2])
    step = steps[highest / steps <= 6][0]
    top = step * np.ceil(highest / step)
    heights = np.column_stack([values, values - reach, values + reach]).clip(min=0) / top
    return {
        "kind": "scree",
        "label": label,
        "points": heights.round(4).tolist(),
        "ticks": [(f"{tick:.4g}", tick / top) for tick in np.arange(0, top + step / 2, step)],
        "floor": floor / top,
        "kept": kept,
        "note": "",
    }


def bars(
    values: pd.DataFrame,
    intervals: Sequence[pd.DataFrame] = (),
    units: np.ndarray | None = None,
    reach: float = 0.0,
) -> Exhibit:
    """Show each value as a number and a bar, on an axis of at least this `reach`.

    Rows of unlike size have `units`, which multiply their bars.
    """
    cells = np.stack([each.to_numpy(float) for each in (values, *intervals)], axis=2)[:, :MOST_PANELS]
    lengths = cells if units is None else cells * units[:, None, None]
    rows = largest(abs(lengths[..., 0]).max(axis=1))
    # An unbounded interval runs to the edges.
    longest = abs(lengths[rows]).max(initial=reach, where=np.isfinite(lengths[rows]))
    places = (50 + 50 * lengths / (longest or 1)).clip(0, 100).round(1)
    write = np.vectorize(_loading if units is None and abs(cells).max() <= 1 else number, otypes=[str])
    notes = [_rows_note(len(values), "the largest values")]
    if values.shape[1] > MOST_PANELS:
        notes.append(f"The first {MOST_PANELS} of {values.shape[1]} panels are shown.")
    return {
        "kind": "bars",
        "head": list(values.columns[:MOST_PANELS]),
        "labels": short_labels(values.index),
        "rows": [
            (values.index[at], list(zip(write(cells[at]).tolist(), places[at].tolist(), strict=True)))
            for at in rows
        ],
        "note": " ".join(notes).strip(),
    }


def heatmap(correlations: pd.DataFrame) -> Exhibit:
    matrix = correlations.to_numpy()
    rows = largest(abs(matrix - np.eye(len(matrix))).max(axis=1))
    labels = short_labels(correlations.index)
    return {
        "kind": "heatmap",
        "rows": [(labels[correlations.index[at]], matrix[at, rows].tolist()) for at in rows],
        "note": _rows_note(len(matrix), "the strongest correlations"),
    }


def plane(loadings: pd.DataFrame) -> Exhibit:
    """Place each column by its first two loadings, with its name in the nearest spot that is free."""
    vectors = loadings.to_numpy()[:, :2]
    rows = largest(np.hypot(*vectors.T))
    limit = np.ceil(20 * abs(vectors).max()) / 20
    places = (vectors[rows] * [_RADIUS, -_RADIUS] / limit).round(1).tolist()
    # Each box is a left edge, a right edge and a height.
    taken = [(x - 3, x + 3, y) for x, y in places]
    labels = short_labels(loadings.index)
    points = []
    for name, (x, y) in zip(loadings.index[rows], places, strict=True):
        width = _LETTER_WIDTH * cell_len(labels[name])
        for lines, side in product((0, -1, 1, -2, 2, -3, 3, -4, 4), (1, -1) if x > 0 else (-1, 1)):
            left, right = sorted((x + side * 6, x + side * (6 + width)))
            height = y + lines * _LETTER_HEIGHT
            if all(right < a or b < left or abs(height - c) >= _LETTER_HEIGHT - 1 for a, b, c in taken):
                break
        taken.append((left, right, height))
        points.append((labels[name], x, y, side, round(height, 1)))
    return {
        "kind": "plane",
        "axes": list(loadings.columns[:2]),
        "radius": _RADIUS,
        "limit": limit,
        "points": points,
        "note": _rows_note(len(vectors), "the largest loadings"),
    }


def _loading(value: float) -> str:
    return f"{value:z.3f}".replace("-", "−")


def _rows_note(count: int, which: str) -> str:
    return f"Of {count:,} columns, the {MOST_ROWS} with {which} are shown." if count > MOST_ROWS else ""
