"""Whatever the public scaling, one person moves no query of a PCA by more than its sensitivity."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.audit.faults import movement
from npm_toolkit.audit.tape import Tape
from npm_toolkit.data.groups import read_groups
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.data.schema import Schema
from npm_toolkit.privacy.codes import Classifier, Embedding
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.row_sums import POINT_STEPS
from npm_toolkit.privacy.rows import ProtectedRows

D = 3
OTHERS = np.random.default_rng(0).choice([0, 0, 0, np.nan, -1.5, 0.3, 2, 1e6], size=(40, D))
PEOPLE = np.arange(40) % 17
CELLS = st.sampled_from([0, np.nan, 1, -1, 1e-320, 1e-160, 1e6, -5e139, 5e139]) | st.floats(-3, 3)
SIZES = st.sampled_from([1e-22, 1e-3, 1.0, 1e6, 1e20])
IDENTITY = {"limit": np.inf, "centre": 0.0, "factor": 1.0, "logs": False}
EDGES = torch.tensor([0.5, 2, 8], dtype=torch.float64)


def scaling_of(limit, centre, factor, logs):
    ones = torch.ones(D, dtype=torch.float64)
    low = ones.new_tensor([-min(limit, 700), -limit, -limit])
    shifts = ones.new_tensor([0, np.nan, np.nan]) if logs else None
    return Scaling(low, limit * ones, centre * ones, factor * ones, shifts)


def movements(added, scaling, radius, stored, delta, missing="filled"):
    """Return how far the person with the `added` rows moves each release, in sensitivities."""
    tapes = Tape(0), Tape(0)
    tables = OTHERS, np.insert(OTHERS, 5, added, axis=0)
    groups = PEOPLE, np.insert(PEOPLE, 5, [-1] * len(added))
    unscaled = Scaling.about(torch.zeros(2 * D, dtype=torch.float64))
    for table, people, tape in zip(tables, groups, tapes, strict=True):
        parameters = PrivacyParameters(1, delta, seed=tape)
        rows = ProtectedRows(
            stored(table), nt.Row(1), parameters, groups=people, schema=Schema(allows_missing=True)
        )
        rows = rows.complete() if missing == "dropped" else rows
        rows.cell_histogram(scaling, D, 8, 1, 0.1)
        rows.circle_sums(scaling, D, 0.1)
        rows.cell_moments(scaling, D, 0.1)
        rows.count(0.05)
        view = (
            rows.marked(np.arange(D)).scaled(unscaled, radius)
            if missing == "marked"
            else rows.scaled(scaling, radius)
        )
        view.total(0.05)
        view.length_histogram(EDGES, 0.05, ahead=False)
        view.moments(0.1, 0.1)
        view.moments(0.1, 0.1, diagonal=True)
    releases = zip(tapes[0].draws, tapes[1].draws, rows.claim().releases, strict=True)
    return {line.name: movement(draw, other) / line.sensitivity for draw, other, line in releases}


@pytest.mark.parametrize("stored", [np.array, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("delta", [1e-6, 0.0])
@settings(max_examples=20)
@given(
    added=arrays(float, st.tuples(st.integers(1, 3), st.just(D)), elements=CELLS),
    limit=SIZES | st.just(np.inf),
    centre=st.sampled_from([0.0, 0.3, -1e6]),
    factor=SIZES,
    logs=st.booleans(),
    radius=SIZES,
    missing=st.sampled_from(["filled", "marked", "dropped"]),
)
# The square of the factor that clips this row is below the normal floats, and rounds up by half.
@example(added=np.array([[5.5e139, 0, 0]]), radius=1e-22, missing="filled", **IDENTITY)
def test_any_added_person(stored, delta, added, limit, centre, factor, logs, radius, missing):
    moved = movements(added, scaling_of(limit, centre, factor, logs), radius, stored, delta, missing)
    assert max(moved.values()) <= 1 + 1e-8, moved


@pytest.mark.parametrize("delta", [1e-6, 0.0])
def test_no_sensitivity_is_larger_than_it_must_be(delta):
    """These cells lie at an eighth of the circle, where a point has the largest summed magnitude."""
    moved = movements(
        np.full((2, D), 2**0.5 - 1), scaling_of(**IDENTITY), (2**0.5 - 1) * D**0.5, np.array, delta
    )
    # The variances' term is longest in L2 for a row along one axis.
    expected = dict.fromkeys(moved, 1) | {"variances": D**-0.5 if delta else 1}
    # A point of the parabola is longest in L2 at 0 and ±1, and in L1 at ±½.
    u = 2**0.5 - 1
    expected["columns' moments"] = (1 - u**2 + u**4) ** 0.5 if delta else (u + 1 - u**2) / 1.25
    # A point of the circle is rounded toward 0 by up to a step, and a row is a few of its own steps short.
    assert moved.pop("locations and scales") == pytest.approx(1, rel=2**0.5 / POINT_STEPS)
    assert moved == pytest.approx({name: expected[name] for name in moved}, rel=1e-4)


@pytest.mark.parametrize(("cell", "delta"), [(0.5, 0.0), (1.0, 1e-6), (np.nan, 1e-6)])
def test_a_cell_can_reach_the_sensitivity_of_the_columns_moments(cell, delta):
    moved = movements(np.full((2, D), cell), scaling_of(**IDENTITY), 1, np.array, delta)
    assert moved["columns' moments"] == pytest.approx(1)


def opened(cells, tape, **options):
    return ProtectedRows(cells, nt.Row(1), PrivacyParameters(1, 1e-6, seed=tape), **options)


VIEWS = {
    "the same": lambda rows: rows,
    "scaled": lambda rows: rows.scaled(scaling_of(**IDENTITY | {"centre": 0.3}), 1),
    "coarse": lambda rows: rows.coarse(100),
    "directions": lambda rows: rows.directions(),
    "complete": lambda rows: rows.complete(),
    "marked": lambda rows: rows.marked(np.arange(1)),
    "sample": lambda rows: rows.sample(0.5),
}


@pytest.mark.parametrize("view_of", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("diagonal", [False, True])
def test_sums_taken_ahead_change_no_views_moments(view_of, diagonal):
    def sums(ahead, taker):
        tape = Tape(0)
        rows = opened(OTHERS, tape, schema=Schema(allows_missing=True))
        both = rows, view_of(rows)
        both[taker].length_histogram(EDGES, 0.1, ahead)
        both[1 - taker].moments(0.1, 0.1, diagonal)
        return [draw.exact.tolist() for draw in tape.draws]

    for taker in 0, 1:
        assert sums(diagonal, taker) == sums(not diagonal, taker) == sums(None, taker)


@pytest.mark.parametrize("stored", [np.array, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("chance", [None, 0.5])
@pytest.mark.parametrize("cells", [OTHERS, OTHERS * np.nan, OTHERS[:0]], ids=["some", "none", "no rows"])
def test_complete_and_marked_rows_keep_their_persons_weight(stored, chance, cells):
    tape, people = Tape(0), PEOPLE[: len(cells)]
    rows = opened(stored(cells), tape, groups=people, schema=Schema(allows_missing=True))
    weights = 1 / np.bincount(people)[people]
    if chance:
        rows = rows.sample(chance)
        weights *= Tape(0).coins(len(set(people)), chance)[read_groups(cells, people).people]
    rows.complete().count(0.1)
    rows.marked(np.array([2])).cell_moments(Scaling.about(torch.zeros(D + 1).double()), D + 1, 0.1)
    count, moments = (draw.exact for draw in tape.draws)
    assert float(count) == pytest.approx(weights @ ~np.isnan(cells).any(axis=1))
    assert [moments[2, 2], moments[D, 0]] == pytest.approx([weights @ np.isnan(cells[:, 2])] * 2)


@pytest.mark.parametrize("query", ["circle_sums", "cell_moments"])
def test_cells_are_summed_exactly_past_the_range_of_float64(query):
    """A third of a person's weight is odd, and so is this point, so a float64 total would lose low bits."""
    n = 3 * 2**15
    scaling = Scaling.about(torch.zeros(1, dtype=torch.float64))
    one, many = Tape(0), Tape(0)
    for tape, height in (one, 3), (many, n):
        rows = opened(np.full((height, 1), 1e-3), tape, groups=np.arange(height) // 3)
        getattr(rows, query)(scaling, 1, 1)
    assert many.draws[0].exact.equal(n // 3 * one.draws[0].exact)


def test_an_unlisted_level_is_at_the_centre_when_clusters_are_profiled():
    """So `cluster_totals` puts the row in the cluster that `cluster_sums` does."""
    tape = Tape(0)
    table = pd.DataFrame({"x": [0.1], "kind": ["other"], "y": [1.0]})
    schema = Schema(("x",), {"kind": ("a", "b")}, unlisted_is_missing=True)
    rows = opened(table, tape, schema=schema, further=Schema(("y",)))
    ones = torch.ones(3, dtype=torch.float64)
    centred = Scaling.about(ones.new_tensor([0, 0.5, 0.5]))
    for by_distance in False, True:
        embedding = Embedding(ones[:, None], centred, 1.0)
        classifier = Classifier(ones.new_tensor([[1], [-1]]), torch.arange(2), 2, by_distance=by_distance)
        rows.cluster_totals(embedding, classifier, 0 * ones[:1], ones[:1], 0.1)
        rows.cluster_sums(embedding, classifier, centred, ones.new_zeros(2, 3), ones[:2], 0.1)
        totals, sums = tape.draws[-2:]
        assert totals.exact[:, -1].tolist() == (sums.exact[:, -2] > 0).tolist() == [1, 0]
