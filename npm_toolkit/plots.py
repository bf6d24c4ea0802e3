"""Pictures of results. Each function returns a matplotlib figure and draws only what it is given."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.ticker import MaxNLocator

from npm_toolkit.labels import clearest, largest, short_labels
from npm_toolkit.storage.atomic import atomic_path
from npm_toolkit.tensors import to_numpy
from npm_toolkit.types import PathLike

if TYPE_CHECKING:
    import pandas as pd

__all__ = [
    "accuracy",
    "affinity",
    "centres",
    "landmark_graph",
    "loadings",
    "save",
    "scree",
    "spectrum",
    "trace",
]

_TRACE_PANELS = {
    "sin": "To the reference (sin θ)",
    "coherence": "Coherence",
    "noise_scale": "Noise scale",
    "change": "Change (sin θ)",
    "sampling_error": "Sampling error ‖G‖",
    "relative_error": "Relative error",
}
# The most cells on a side of the picture. With more, a sparse graph's single edges are too small to see.
_MAX_AFFINITY_CELLS = 150
# The most panels that fit on a page and can still be read.
_MOST_PANELS = 12


def trace(records: Sequence[Any] | Mapping[str, Sequence[Any]]) -> Figure:
    """Draw what a trace records of each iteration, with any angle to a reference beside the coherence.

    Parameters
    ----------
    records : trace, or mapping from a name to a trace
        A result's ``trace``, or what ``altmin_steps`` returns. Each stage of each trace gets a line.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import npm_toolkit as nt
    >>> len(trace(nt.noisy_power_method(np.diag([3.0, 2.0, 1.0]), 1, seed=0).trace).axes)
    3
    """
    runs = records if isinstance(records, Mapping) else {"": records}
    lines: dict[str, list[dict[str, Any]]] = {}
    for name, run in runs.items():
        for step, record in enumerate(run, 1):
            row = vars(record) | ({"sin": record.angles.sin} if record.angles else {})
            stage = row.get("stage", "altmin")
            lines.setdefault(f"{name}, {stage}" if name else stage, []).append(row | {"step": step})
    recorded = {field for rows in lines.values() for row in rows for field in row} | {"coherence"}
    fields = [field for field in _TRACE_PANELS if field in recorded]
    across = 2 if "sin" in recorded else 1
    figure = Figure(figsize=(6 + 1.5 * across, 0.5 + 2 * len(fields) / across), layout="constrained")
    grid = figure.subplots(len(fields) // across, across, sharex=True, squeeze=False)
    for axes, field in zip(grid.flat, fields, strict=True):
        for label, rows in lines.items():
            values = [row.get(field, np.nan) for row in rows]
            axes.plot([row["step"] for row in rows], values, ".-", label=_literal(label))
        axes.set_ylabel(_TRACE_PANELS[field])
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        _fit_scale(axes)
    if lines:
        grid[0, -1].legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    figure.supxlabel("Iteration", fontsize="medium")
    return figure


def spectrum(singular_values: Any, *, noise_floor: float | None = None, noise: Any = None) -> Figure:
    """Draw singular values against the level that noise alone would reach.

    Parameters
    ----------
    singular_values : array
    noise_floor : float, optional
        A private result's ``noise_floor``.
    noise : array, optional
        A private result's ``singular_value_noise``, drawn as bars of two standard deviations.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> spectrum([9.0, 5.0, 1.0], noise_floor=2.0).axes[0].get_ylabel()
    'Singular value'
    """
    return _by_component("Singular value", singular_values, noise_floor, noise)


def scree(variances: Any, *, noise_floor: float | None = None, noise: Any = None) -> Figure:
    """Draw the components' variances against the level that noise alone would reach.

    Parameters
    ----------
    variances : array
        A `PrivatePCA`'s ``explained_variance_``.
    noise_floor : float, optional
        Its ``noise_floor_``.
    noise : array, optional
        Its ``explained_variance_noise_``, drawn as bars of two standard deviations.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> scree([4.0, 1.0], noise=[0.1, 0.1]).axes[0].get_ylabel()
    'Variance'
    """
    return _by_component("Variance", variances, noise_floor, noise)


def loadings(table: "pd.DataFrame") -> Figure:
    """Draw each column's loading as a bar, with a panel for each of the first twelve components.

    Parameters
    ----------
    table : DataFrame
        A `PrivatePCA`'s ``loadings()``. Of more than 40 rows, those with the largest loadings are drawn.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import pandas as pd
    >>> len(loadings(pd.DataFrame({"PC1": [0.6, 0.8], "PC2": [0.8, -0.6]}, ["age", "pay"])).axes)
    2
    """
    shown = table.iloc[:, :_MOST_PANELS]
    rows = largest(shown.abs().max(axis=1).to_numpy())
    shown = shown.iloc[rows]
    height, width = shown.shape
    figure = Figure(figsize=(3 + 1.7 * width, 1.4 + 0.25 * height), layout="constrained")
    panels = figure.subplots(1, width, sharex=True, sharey=True, squeeze=False)[0]
    for axes, (component, values) in zip(panels, shown.items(), strict=True):
        axes.barh(range(height), values, color=np.where(values < 0, "C1", "C0"))
        axes.axvline(0, color="0.3", linewidth=0.8)
        axes.set_title(str(component), parse_math=False)
        axes.grid(alpha=0.3)
    texts, families = _drawable(table.index, rows)
    panels[0].set_yticks(range(height), texts, parse_math=False, family=families)
    panels[0].set_ylim(height - 0.5, -0.5)
    part = f" ({height} of {len(table)} columns, {width} of {table.shape[1]} components)"
    figure.supxlabel("Loading" + (part if shown.shape != table.shape else ""), fontsize="medium")
    return figure


def _drawable(names: Any, shown: np.ndarray) -> tuple[list[str], list[str]]:
    """Return the labels at the `shown` positions, and font families that have their letters.

    A name that no font can draw becomes its column's number.
    """
    short = short_labels(names)
    labels = {at + 1: short[names[at]] for at in shown}
    lacking = set("".join(labels.values())) - {"\n"}
    families = list(FontProperties().get_family())
    for name in [*families, *sorted(fontManager.get_font_names())]:
        # Matplotlib's font of last resort has a box for every letter.
        if lacking and not name.startswith("Last Resort"):
            font = get_font(findfont(FontProperties(family=[name])))
            if drawn := {letter for letter in lacking if font.get_char_index(ord(letter))}:
                families.append(name)
                lacking -= drawn
    if lacking:
        warnings.warn(
            "No installed font has the letters of some column names, so the plot numbers those columns. "
            "Install one that has them, such as Noto Sans CJK, and clear Matplotlib's font cache.",
            stacklevel=3,
        )
    return [f"column {at}" if lacking & set(label) else label for at, label in labels.items()], families


def _by_component(what: str, sizes: Any, noise_floor: float | None, noise: Any) -> Figure:
    figure, axes = _one_panel("Component", what)
    values = to_numpy(sizes)
    spread = None if noise is None else 2 * to_numpy(noise)
    label = f"{what.lower()}s" + ("" if noise is None else " ± 2 sd of error")
    axes.errorbar(np.arange(len(values)) + 1, values, spread, fmt="o-", capsize=3, label=label)
    if noise_floor is not None:
        axes.axhspan(0, noise_floor, color="C3", alpha=0.15, label="noise floor")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend()
    return figure


def accuracy(
    epsilons: Sequence[float],
    scores: Sequence[float],
    *,
    baseline: float | None = None,
    label: str = "Accuracy",
) -> Figure:
    """Draw a score against ε. A score measured on the raw data is not private, and nor is its picture.

    Parameters
    ----------
    epsilons, scores : sequences of float
    baseline : float, optional
        The score without privacy.
    label : str
        What the score is.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> accuracy([0.5, 1, 4], [0.8, 0.9, 0.99], baseline=1.0).axes[0].get_xscale()
    'log'
    """
    figure, axes = _one_panel("ε (smaller is more private)", _literal(label))
    order = np.argsort(epsilons)
    axes.semilogx(np.take(epsilons, order), np.take(scores, order), "o-", label="private")
    if baseline is not None:
        axes.axhline(baseline, color="0.3", linestyle="--", label="not private")
    axes.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
    axes.minorticks_off()
    axes.legend()
    return figure


def affinity(weights: Any, labels: Any) -> Figure:
    """Draw an affinity matrix with its points sorted by cluster. Good clusters show as diagonal blocks.

    Parameters
    ----------
    weights : array or sparse matrix of shape (n, n)
        A large one is summed into tiles, and is never made dense.
    labels : array of shape (n,)

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> affinity(np.eye(4), [1, 0, 1, 0]).axes[0].images[0].get_array().shape
    (4, 4)
    """
    cells, labels = _graph(weights, labels)
    n = len(labels)
    side = min(n, _MAX_AFFINITY_CELLS)
    tile = np.argsort(np.argsort(labels, kind="stable")) * side // n
    image = np.zeros((side, side))
    np.add.at(image, (tile[cells.row], tile[cells.col]), np.abs(cells.data))

    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="Points, sorted by cluster", ylabel="Points, sorted by cluster")
    drawn = axes.imshow(image, cmap="Blues", norm=PowerNorm(0.5, vmin=0), extent=(0, n, n, 0))
    for edge in np.cumsum(np.unique(labels, return_counts=True)[1])[:-1]:
        axes.axhline(edge, color="0.6", linewidth=0.5)
        axes.axvline(edge, color="0.6", linewidth=0.5)
    figure.colorbar(drawn, label="Affinity" if side == n else "Affinity in a tile")
    return figure


def centres(values: Any, noise: Any, names: Sequence[Any] | None = None) -> Figure:
    """Draw each cluster's centre, with a panel for each column in its own units.

    Parameters
    ----------
    values : array of shape (n_clusters, d)
        A private clustering's ``centres``. Of more than 12 columns, those that differ most are drawn.
    noise : array of shape (n_clusters, d)
        Its ``centre_noise``, drawn as bars of two standard deviations.
    names : sequence, optional
        The columns' names, such as its ``schema.encoded_names``. By default they count from 1.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> centres([[30, 0.2], [60, 0.7]], [[1, 0.1], [2, 0.1]], ["age", "owner"]).axes[1].get_title()
    'owner'
    """
    values, noise = to_numpy(values), to_numpy(noise)
    k, d = values.shape
    shown = clearest(values, noise, _MOST_PANELS)
    titles, families = _drawable(list(range(1, d + 1) if names is None else names), shown)
    across = math.ceil(math.sqrt(len(shown)))
    down = math.ceil(len(shown) / across)
    figure = Figure(figsize=(1 + 2.4 * across, 0.5 + down * min(1 + 0.2 * k, 5)), layout="constrained")
    for place, (column, title) in enumerate(zip(shown, titles, strict=True), 1):
        axes = figure.add_subplot(down, across, place, ylim=(k - 0.5, -0.5))
        axes.errorbar(values[:, column], range(k), xerr=2 * noise[:, column], fmt="o", markersize=4)
        axes.set_title(title, parse_math=False, family=families, fontsize="medium")
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    figure.supylabel("Cluster", fontsize="medium")
    part = f" ({len(shown)} of {d:,} columns)" if len(shown) < d else ""
    figure.supxlabel(f"Centre ± 2 deviations of the noise{part}", fontsize="medium")
    return figure


def landmark_graph(weights: Any, labels: Any) -> Figure:
    """Draw landmarks as dots, coloured by cluster and sized by their people, with the links between them.

    Parameters
    ----------
    weights : array or sparse matrix of shape (m, m)
        A private clustering's ``affinity``.
    labels : array of shape (m,)
        Its ``landmark_labels``.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> len(landmark_graph(np.ones((4, 4)), [1, 0, 1, 0]).axes[0].collections[0].get_segments())
    6
    """
    cells, labels = _graph(weights, labels)
    graph = cells.toarray()
    places = _spring_layout(graph, labels)
    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.add_subplot(title="Landmarks, linked by the people who use both", aspect="equal")
    first, second = np.triu(graph, 1).nonzero()
    strengths = graph[first, second] / (graph[first, second].max(initial=0) or 1)
    links = np.stack([places[first], places[second]], axis=1)
    axes.add_collection(LineCollection(list(links), colors="0.6", linewidths=0.2 + 1.5 * strengths, zorder=1))
    areas = 8 + 4000 * graph.sum(axis=1) / (graph.sum() or 1)
    for number, label in enumerate(np.unique(labels)):
        members = labels == label
        axes.scatter(places[members, 0], places[members, 1], s=areas[members], c=f"C{number}", zorder=2)
        middle = np.median(places[members], axis=0)
        axes.annotate(str(label), tuple(middle), weight="bold", fontsize="x-large", parse_math=False)
    axes.set_axis_off()
    return figure


def _graph(weights: Any, labels: Any) -> tuple[scipy.sparse.coo_array, np.ndarray]:
    cells = scipy.sparse.coo_array(weights if scipy.sparse.issparse(weights) else to_numpy(weights))
    n = len(labels)
    if cells.shape != (n, n) or not n:
        raise ValueError(f"weights has shape {cells.shape} and there are {n} labels. Pass one for each row.")
    return cells, to_numpy(labels)


def _spring_layout(graph: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A force-directed layout: links attract and all pairs repel. Each cluster starts on its own spot."""
    groups = np.unique(labels, return_inverse=True)[1]
    spots = np.exp(2j * np.pi * groups / (groups.max() + 1)) + 0.2 * np.exp(1j * np.arange(len(labels)))
    attraction = graph / (graph.sum(axis=1, keepdims=True) + 1e-300)
    for pace in np.linspace(0.1, 0.005, 100):
        apart = spots[:, None] - spots
        repulsion = (apart / (abs(apart) ** 2 + 1e-4)).mean(axis=1)
        force = 0.3 * repulsion - 4 * (attraction * apart).sum(axis=1) - 0.1 * spots
        spots += pace * force / np.maximum(abs(force), 0.5)
    return np.column_stack([spots.real, spots.imag])


def save(figure: Figure, path: PathLike) -> None:
    """Write a figure in the format of the path's suffix. A failure leaves an existing file whole.

    Parameters
    ----------
    figure : matplotlib.figure.Figure
    path : str or path
        Such as a name that ends in ``.png``, ``.svg`` or ``.pdf``.
    """
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=130, format=scratch.suffix[1:].lower())


def _literal(text: str) -> str:
    """Keep a caller's text from being read as a formula, or as a line to leave out of the legend."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def _one_panel(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.grid(alpha=0.3)
    return figure, axes


def _fit_scale(axes: Axes) -> None:
    """Use a log scale for positive values that span over two decades, and otherwise start from zero."""
    values = np.concatenate([[], *(line.get_ydata() for line in axes.lines)])
    top = np.nanmax(values, initial=0) or 1
    if 0 < 100 * np.nanmin(values, initial=top) < top:
        axes.set_yscale("log")
    else:
        axes.set_ylim(-0.04 * top, 1.08 * top)
