"""Whatever the public scaling, one person moves no query of a PCA by more than its sensitivity."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.audit.faults import movement
from npm_toolkit.audit.tape import Tape
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.data.schema import Schema
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.row_sums import POINT_STEPS
from npm_toolkit.privacy.rows import ProtectedRows

D = 3
OTHERS = np.random.default_rng(0).choice([0, 0, 0, np.nan, -1.5, 0.3, 2, 1e6], size=(40, D))
PEOPLE = np.arange(40) % 17
CELLS = st.sampled_from([0, np.nan, 1, -1, 1e-320, 1e-160, 1e6, -5e139, 5e139]) | st.floats(-3, 3)
SIZES = st.sampled_from([1e-22, 1e-3, 1.0, 1e6, 1e20])
IDENTITY = {"limit": np.inf, "centre": 0.0, "factor": 1.0, "logs": False}


def scaling_of(limit, centre, factor, logs):
    ones = torch.ones(D, dtype=torch.float64)
    low = ones.new_tensor([-min(limit, 700), -limit, -limit])
    shifts = ones.new_tensor([0, np.nan, np.nan]) if logs else None
    return Scaling(low, limit * ones, centre * ones, factor * ones, shifts)


def movements(added, scaling, radius, stored, delta):
    """Return how far the person with the `added` rows moves each release, in sensitivities."""
    tapes = Tape(0), Tape(0)
    tables = OTHERS, np.insert(OTHERS, 5, added, axis=0)
    groups = PEOPLE, np.insert(PEOPLE, 5, [-1] * len(added))
    for table, people, tape in zip(tables, groups, tapes, strict=True):
        parameters = PrivacyParameters(1, delta, seed=tape)
        rows = ProtectedRows(
            stored(table), nt.Row(1), parameters, groups=people, schema=Schema(allows_missing=True)
        )
        rows.cell_histogram(scaling, D, 8, 1, 0.1)
        rows.circle_sums(scaling, D, 0.1)
        view = rows.scaled(scaling, radius)
        view.total(0.1)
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
)
# The square of the factor that clips this row is below the normal floats, and rounds up by half.
@example(added=np.array([[5.5e139, 0, 0]]), radius=1e-22, **IDENTITY)
def test_any_added_person(stored, delta, added, limit, centre, factor, logs, radius):
    moved = movements(added, scaling_of(limit, centre, factor, logs), radius, stored, delta)
    assert max(moved.values()) <= 1 + 1e-8, moved


@pytest.mark.parametrize("delta", [1e-6, 0.0])
def test_no_sensitivity_is_larger_than_it_must_be(delta):
    """These cells lie at an eighth of the circle, where a point has the largest summed magnitude."""
    moved = movements(
        np.full((2, D), 2**0.5 - 1), scaling_of(**IDENTITY), (2**0.5 - 1) * D**0.5, np.array, delta
    )
    # The variances' term is longest in L2 for a row along one axis.
    expected = dict.fromkeys(moved, 1) | {"variances": D**-0.5 if delta else 1}
    # A point of the circle is rounded toward 0 by up to a step, and a row is a few of its own steps short.
    assert moved.pop("locations and scales") == pytest.approx(1, rel=2**0.5 / POINT_STEPS)
    assert moved == pytest.approx({name: expected[name] for name in moved}, rel=1e-4)
