"""What a report says of each kind of result. It reads only what the saved release holds."""

from collections.abc import Iterator, Sequence
from itertools import compress
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import npm_toolkit as nt
from npm_toolkit.conventions import SIGNIFICANCE
from npm_toolkit.labels import MOST_ROWS, clearest
from npm_toolkit.reporting.exhibits import MOST_PANELS, Exhibit, bars, heatmap, number, plane, scree, table
from npm_toolkit.tensors import to_numpy

# ruff: noqa: SLF001

# Beyond this many columns, the report leaves out what needs a further bootstrap, which would be slow.
_WIDE = 300
# This many clusters fit across a page with their intervals written out.
_SIDE_BY_SIDE = MOST_PANELS // 2
_Z_95 = NormalDist().inv_cdf(1 - SIGNIFICANCE / 2)
_ALIGNMENT = (
    "Alignment estimates the squared cosine of a component with the span of the exact leading ones: "
    "1 is exact, and under 0.5 is more noise than signal."
)
_NOT_SAMPLING = "They are about this table, and leave out sampling error."
_SAMPLING = "They are for the population that the people sample, and include sampling error."


class Section(NamedTuple):
    title: str
    text: str
    exhibits: Sequence[Exhibit] = ()


def described(result: Any) -> tuple[str, nt.Receipt, list[Section]]:
    """Return the title, the receipt and the sections of a result's page."""
    receipt = getattr(result, "receipt_", getattr(result, "receipt", None))
    for kind, (title, sections) in _KINDS.items():
        if receipt is not None and isinstance(result, getattr(nt, kind)):
            return title, receipt, list(sections(result))
    raise ValueError(
        f"A report shows a private result, and this {type(result).__name__} has no receipt of a release. "
        "Pass a fitted private estimator, what a private function returned, or what nt.load read."
    )


def about_intervals(intervals: pd.DataFrame, sampling: bool) -> str:
    """Say what the intervals from `low` to `high` are for."""
    text = f"These are 95% intervals. {_SAMPLING if sampling else _NOT_SAMPLING}"
    if np.isinf(intervals[["low", "high"]].to_numpy()).any():
        text += " An infinite end means that the release sets no limit on that side."
    return text


def by_level(release: "nt.PrivateCovariance") -> dict[Any, pd.DataFrame]:
    """Describe the people at each level, for the first few categories whose levels fit side by side."""
    levels = release.schema_.levels
    names = [name for name in levels if 1 < len(levels[name]) <= MOST_PANELS]
    has_others = len(release.schema_.columns) > 1
    return {name: release.describe(name) for name in names[:MOST_PANELS] if has_others}


def intercepts_of(model: "nt.Regression") -> list[float]:
    """Return the intercepts that go with `summary`. With classes, `intercept_` is that of their scores."""
    if model.classes_ is None or _holds_scores(model):
        return np.ravel(model.intercept_).tolist()
    release = model._reader
    shares = release.location_[[release.column_names_.index(f"{model.target}={c}") for c in model.classes_]]
    coef = model.summary()["coef"].to_numpy().reshape(len(shares), -1)
    return (shares - coef @ release.location_[model._used]).tolist()


def _holds_scores(model: "nt.Regression") -> bool:
    """Say whether the summary has discriminant scores, as that of a model from version 0.3 does."""
    is_own = model.coef_.any() and np.array_equal(model.summary()["coef"], model.coef_.ravel())
    return model.classes_ is not None and bool(is_own)


def _pca(pca: "nt.PrivatePCA") -> Iterator[Section]:
    yield _overview(pca, pca.release_)
    yield from _components(pca, pca.release_, "")
    if pca.release_ is not None:
        yield from _table_of(pca.release_)


def _covariance(release: "nt.PrivateCovariance") -> Iterator[Section]:
    yield _overview(release, release)
    yield from _table_of(release)
    if len(release.column_names_) > _WIDE:
        yield from _components(release.pca(MOST_PANELS), release, "")
    else:
        why = "Kept are those above both privacy noise and sampling noise, and at least one. "
        yield from _components(release.pca("auto"), release, why)


def _overview(fitted: Any, release: "nt.PrivateCovariance | None") -> Section:
    sentences = [f"Columns: {len(fitted.column_names_):,}, counting each level of a category."]
    if release is not None:
        sentences.append(f"People: about {release.n_samples_:,.0f}, counted with noise.")
    if fitted.clipped_share_ is not None:
        share = fitted.clipped_share_
        sentences.append(f"Clipping removed about {share:.0%} of the variance, before it was restored.")
    if fitted.missing == "drop":
        sentences.append("Rows with a missing value were left out.")
    elif release is not None and release._released.pairs is not None:
        sentences.append("Each covariance is from the people who have both values.")
    elif fitted.missing:
        sentences.append("Any missing value counts as its column's mean.")
    if fitted._logs:
        logged = list(compress(fitted.column_names_, np.isfinite(fitted._logs[0])))
        sentences.append(f"Analysed as logarithms: {_listed(logged)}.")
    if fitted.unmeasured_:
        sentences.append(
            f"These columns could not be measured, so what is shown of them is unreliable: "
            f"{_listed(fitted.unmeasured_)}."
        )
    else:
        sentences.append("No column was flagged as too noisy to measure.")
    return Section("The table", " ".join(sentences))


def _components(pca: "nt.PrivatePCA", release: "nt.PrivateCovariance | None", why: str) -> Iterator[Section]:
    loadings = pca.loadings()
    d, k = loadings.shape
    standardized, rotated = getattr(pca, "_analysis", (pca.standardize, False))
    costly = release is not None and d > _WIDE
    full = pca if release is None or costly else release.pca(min(d, MOST_ROWS), standardize=standardized)
    variances = full.explained_variance_
    shown = min(len(variances), MOST_ROWS)
    errors = full.explained_variance_noise_
    text = (
        f"The variance of {'all' if shown == d else f'the first {shown} of'} {d:,} components, "
        f"{'of standardized columns' if standardized else 'in the units of the columns'}"
        f"{', before rotation' if rotated and full is not pca else ''}. The {k} kept are filled. {why}"
    )
    if errors is not None:
        text += "Bars reach two standard errors. A component in the shaded band is mostly noise."
    yield Section("Scree", text, [scree("Variance", variances, errors, pca.noise_floor_, k)])

    columns = {
        "Component": loadings.columns,
        "Variance": pca.explained_variance_,
        "Standard error": pca.explained_variance_noise_,
        "Share": [f"{share:.1%}" for share in to_numpy(pca.explained_variance_ratio_)],
        "Alignment": pca.alignment_,
        "Own alignment": pca.component_alignment_,
        "Above the noise": np.where(to_numpy(pca.explained_variance_) < pca.noise_floor_, "no", "yes")
        if pca.noise_floor_
        else None,
    }
    text = "This result was saved without estimates of its alignment."
    if pca.alignment_ is not None:
        text = f"{_ALIGNMENT} Own alignment is with the exact one of its rank, and falls when neighbours mix."
    yield Section("Components" + (", after varimax" if rotated else ""), text, [table(columns)])

    text = "The weight of each column in each component. A component's sign is arbitrary. "
    if costly or pca.component_alignment_ is None:
        text += "For a table this wide, loading_intervals() gives the intervals." if costly else ""
        yield Section("Loadings", text, [bars(loadings)])
    else:
        text += f"Lines are {'rough ' if release is None else ''}95% intervals, and pale bars may be 0. "
        yield Section(
            "Loadings",
            text + (_NOT_SAMPLING if release is None else _SAMPLING),
            [bars(loadings, pca.loading_intervals())],
        )
    if k > 1:
        text = "Columns that point the same way go together in the first two components."
        yield Section("Loading plot", text, [plane(loadings)])


def _table_of(release: "nt.PrivateCovariance") -> Iterator[Section]:
    text = "In hundredths, with noise. Blue is positive and orange negative. Noise can hide a weak one."
    yield Section("Correlations", text, [heatmap(release.correlation())])
    whole = release.describe()
    columns = {
        "Column": release.column_names_,
        "Missing": [f"{share:.0%}" for share in whole["missing"]],
        "Mean": whole["mean"].to_numpy(),
        "Interval": _intervals(whole),
        "Standard deviation": whole["std"].to_numpy(),
        "Measured": ["no" if name in release.unmeasured_ else "yes" for name in release.column_names_],
    }
    text = "With noise. The mean of a level is its share among those who answered. "
    yield Section("Columns", text + about_intervals(whole, sampling=True), [table(columns)])
    for name, levels in by_level(release).items() if len(whole) <= _WIDE else ():
        means = [
            f"{number(mean)} ({text})" for mean, text in zip(levels["mean"], _intervals(levels), strict=True)
        ]
        heads = [f"{name}={level}" for level in release.schema_.levels[name]]
        by_head = dict(zip(heads, np.reshape(means, (len(heads), -1)), strict=True))
        columns = {"Column": levels.index.get_level_values(-1)[: len(levels) // len(heads)], **by_head}
        text = f"The means among the people at each level. {about_intervals(levels, sampling=True)}"
        yield Section(f"Means by {name}", text, [table(columns)])


def _intervals(frame: pd.DataFrame) -> list[str]:
    return [f"{number(low)} to {number(high)}" for low, high in zip(frame["low"], frame["high"], strict=True)]


def _regression(model: "nt.Regression") -> Iterator[Section]:
    release = model._reader
    yield _overview(release, release)
    panels = [model.target] if model.classes_ is None else list(model.classes_)
    names = pd.Index(model.column_names_, tupleize_cols=False)
    summary = model.summary()
    coef, *intervals = (
        pd.DataFrame(values.to_numpy().reshape(len(panels), -1).T, names, panels)
        for _, values in summary.items()
    )
    what = "Least squares for"
    if _holds_scores(model):
        what = "A discriminant score for each class of"
    elif model.classes_ is not None:
        what = "The difference that one unit of a column makes to the share of each class of"
    # A model from version 0.3 has one set of intervals, without sampling error.
    sampling = not summary.equals(model.summary(sampling=False))
    text = (
        f"{what} {model.target}, shrunk as far as the noise asks. A category's first level is its reference. "
        "Numbers are in the columns' units, and bars are per standard deviation of the predictor. Pale bars "
        f"may be 0, and lines show the limits. {about_intervals(summary, sampling)}"
    )
    if model.left_out_:
        text += f" Left out, as constant or not measured: {_listed(model.left_out_)}."
    spreads = np.sqrt(release.covariance_.diagonal()[model._used])
    intercepts = table({"Target": panels, "Intercept": intercepts_of(model)})
    yield Section("Coefficients", text, [bars(coef, intervals, spreads), intercepts])


def _svd(result: "nt.SVDResult[Any]") -> Iterator[Section]:
    values = to_numpy(result.singular_values)
    noise = result.singular_value_noise
    columns = {
        "Component": range(1, len(values) + 1),
        "Singular value": values,
        "Standard error": noise,
        "Alignment": result.alignment,
        "Above the noise": np.where(values < result.noise_floor, "no", "yes"),
    }
    text = (
        f"Method: {result.method}. Bars reach two standard errors. A component in the shaded band is mostly "
        f"noise. {_ALIGNMENT}"
    )
    chart = scree("Singular value", values, noise, result.noise_floor, len(values))
    yield Section("Singular values", text, [chart, table(columns)])
    text = "The right singular vectors. Columns count from 1, and a component's sign is arbitrary."
    yield Section("Components", text, [bars(_by_column(result.components, "Component", 1))])


def _labels(result: Any) -> Iterator[Section]:
    labels, sizes = np.unique(to_numpy(result.labels), return_counts=True)
    shares = [f"{share:.1%}" for share in sizes / sizes.sum()]
    text = f"Counts of the {sizes.sum():,} released labels. Noise may have put any member in a wrong cluster."
    yield Section("Clusters", text, [table({"Cluster": labels, "Members": sizes, "Share": shares})])


def _landmarks(result: "nt.PrivateLandmarks[Any]") -> Iterator[Section]:
    sizes = to_numpy(result.sizes)
    k = len(sizes)
    margin = _Z_95 * (result.size_noise or 0)
    ends = [f"{max(size - margin, 0):,.0f} to {size + margin:,.0f}" for size in sizes]
    columns = {
        "Cluster": range(k),
        "People, about": [f"{size:,.0f}" for size in sizes],
        "95% interval": ends if margin else None,
        "Landmarks": np.bincount(to_numpy(result.landmark_labels), minlength=k),
        "Dimension": result.subspace_dims,
    }
    if result.mostly_noise:
        text = (
            f"There are too few people for {k} clusters at this ε, so the clusters below may be none that "
            "the table has. A larger ε, more people or fewer clusters would help."
        )
        yield Section("This result is mostly noise", text)
    text = "Sizes are counted with noise. A landmark is a noisy average of many people, and nobody's own row."
    if result.subspace_dims is not None:
        text += (
            " The clusters were found to be subspaces through the mean of all rows, so centres say little."
        )
    yield Section("Clusters", text, [table(columns)])
    centres = _by_column(result.centres, "Cluster", 0, result.schema)
    text = "The noisy mean of each cluster's rows, after far rows were clipped."
    limits: list[Any] = [-np.inf, np.inf]
    if result.limits is not None:
        *limits, shifts = np.array(result.limits)
        logged = ~np.isnan(shifts)
        for side in limits:
            side[logged] = np.exp(side[logged]) - shifts[logged]
        if logged.any():
            text += f" It is a geometric mean for {_listed(list(centres.index[logged]))}."
    yield _means("Centres", text, centres, result.centre_noise, limits)
    if result.profiles is not None:
        profiles = _by_column(result.profiles, "Cluster", 0).set_axis(
            pd.Index(result.profile_columns, tupleize_cols=False)
        )
        text = (
            "The means of columns that took no part in the clustering. Numbers were clamped to their bounds."
        )
        yield _means("Profiles", text, profiles, result.profile_noise, (-np.inf, np.inf))


def _means(title: str, text: str, means: pd.DataFrame, noise: Any, limits: Any) -> Section:
    """Show a mean for each column and cluster, with its interval within the `limits` of the column."""
    if noise is None:
        return Section(title, text, [bars(means)])
    margins = _Z_95 * to_numpy(noise)
    low, high = (np.clip(means.to_numpy().T + side * margins, *limits).T for side in (-1, 1))
    text += (
        " The mean of a level is its share of the cluster, and each column's bars have their own scale. "
        f"These are 95% intervals for the noise. {_NOT_SAMPLING}"
    )
    rows = clearest(means.to_numpy().T, margins)
    if len(rows) < len(means):
        text += f" Of {len(means):,} columns, the {len(rows)} in which the clusters differ most are shown."
    if means.shape[1] > MOST_ROWS:
        text += f" The first {MOST_ROWS} clusters are shown."
    shown = means.iloc[rows, :MOST_ROWS]
    ends = [pd.DataFrame(side[rows, :MOST_ROWS]) for side in (low, high)]
    units = 1 / np.maximum(abs(low), abs(high))[rows].max(axis=1).clip(min=np.finfo(float).tiny)
    parts = np.array_split(range(shown.shape[1]), np.ceil(shown.shape[1] / _SIDE_BY_SIDE))
    charts = [bars(shown.iloc[:, part], [side.iloc[:, part] for side in ends], units, 1) for part in parts]
    return Section(title, text, charts)


def _subspaces(result: "nt.PrivateSubspaces[Any]") -> Iterator[Section]:
    k, dimension, d = result.subspaces.shape
    text = (
        f"{k} subspaces of dimension {dimension} in {d:,} columns. Each value is the squared cosine of a "
        "column with a subspace: 1 if it lies within it, and 0 if it plays no part."
    )
    leverages = np.square(to_numpy(result.subspaces)).sum(axis=1)
    yield Section("Subspaces", text, [bars(_by_column(leverages, "Cluster", 0, result.schema))])


def _ratings(model: "nt.RatingModel") -> Iterator[Section]:
    fit = model._fit
    positions = np.arange(len(model.item_ids))
    user = fit.unknown_user
    values = fit.items.biases[positions] + fit.items.factors[positions] @ user.factors[0] + user.biases[0]
    ratings = fit.to_ratings(values, positions)
    columns = {"Predicted rating": ratings, "Raters, with noise": fit.popularity}
    yield from _items(model, columns, values if fit.popularity is None else fit.popularity)


def _ranking(model: "nt.RankingModel") -> Iterator[Section]:
    yield from _items(model, {"Score": model._fit.biases}, model._fit.biases)


def _items(model: "nt.Model", columns: dict[str, Any], sizes: np.ndarray) -> Iterator[Section]:
    text = (
        f"Method: {model.method}. Factors: {model.rank}. Items: {len(sizes):,}. This page has nothing on "
        "any one user, and no measure of accuracy, which would take held-out data."
    )
    yield Section("The model", text)
    order = np.argsort(-sizes, kind="stable")
    order = order[model._listed[order]]
    items = {
        name: each[order] for name, each in {"Item": model.item_ids, **columns}.items() if each is not None
    }
    yield Section("Leading items", "What the model says for a user of whom it knows nothing.", [table(items)])


def _by_column(rows: Any, what: str, first: int, schema: Any = None) -> pd.DataFrame:
    k, d = rows.shape
    names = pd.Index((schema and schema.encoded_names) or range(1, d + 1), tupleize_cols=False)
    return pd.DataFrame(to_numpy(rows).T, names, [f"{what} {at}" for at in range(first, first + k)])


def _listed(names: Sequence[Any]) -> str:
    more = f" and {len(names) - MOST_ROWS:,} more" if len(names) > MOST_ROWS else ""
    return ", ".join(map(str, names[:MOST_ROWS])) + more


# By name and lightest first, so that a model's page imports no estimator.
_KINDS: dict[str, tuple[str, Any]] = {
    "RatingModel": ("Rating model", _ratings),
    "RankingModel": ("Ranking model", _ranking),
    "SVDResult": ("Singular value decomposition", _svd),
    "PrivateLabels": ("Clusters", _labels),
    "PrivateCommunities": ("Communities", _labels),
    "PrivateLandmarks": ("Clusters", _landmarks),
    "PrivateSubspaces": ("Subspace clusters", _subspaces),
    "PrivatePCA": ("Principal components", _pca),
    "PrivateCovariance": ("Means and correlations", _covariance),
    "Regression": ("Regression", _regression),
}
