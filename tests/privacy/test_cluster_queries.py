"""Whatever the public centres, radii and scaling, one person moves no query of a clustering too far."""

from dataclasses import replace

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
from npm_toolkit.privacy.codes import Classifier, Embedding
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.rows import ProtectedRows

D = 3
OTHERS = np.random.default_rng(0).choice([0, 0, 0, np.nan, -0.5, 0.3, 2, 1e6], size=(40, D))
PEOPLE = np.arange(40) % 17
CELLS = st.sampled_from([0, np.nan, 1, -1, 1e-320, 1e-160, 1e6, -5e139]) | st.floats(-3, 3)
SIZES = st.sampled_from([1e-200, 1e-22, 0.1, 1.0, 1e20, 1e200])
ONES = torch.ones(D, dtype=torch.float64)
CENTRES = ONES.new_tensor([[0, 0, 0], [-0.3, 0.2, 0]])
PLAIN = Scaling.about(0 * ONES)
IDENTITY = Embedding(ONES.diag(), PLAIN, 1.0)
NEAREST = Classifier(CENTRES, torch.arange(2), 2, by_distance=True)


def opened(cells, tape, delta=1e-6, groups=None):
    parameters = PrivacyParameters(1, delta, seed=tape)
    schema = Schema(allows_missing=True)
    return ProtectedRows(cells, nt.Row(1), parameters, groups=groups, schema=schema, allow_unusable=True)


def movements(added, stored, delta, radius, distance=1.0, stretch=1.0):
    """Return how far the person with the `added` rows moves each release, in sensitivities."""
    tapes = Tape(0), Tape(0)
    tables = OTHERS, np.insert(OTHERS, 5, added, axis=0)
    groups = PEOPLE, np.insert(PEOPLE, 5, [-1] * len(added))
    centres, radii = distance * CENTRES, radius * ONES[:2]
    embedding = replace(IDENTITY, axes=stretch * IDENTITY.axes)
    for table, people, tape in zip(tables, groups, tapes, strict=True):
        rows = opened(stored(table), tape, delta, people)
        rows.direction_sums(centres, 0.25)
        rows.embedded(embedding).nearest_counts(centres, 0.25)
        rows.embedded(embedding).offset_sums(centres, radii, 0.25)
        rows.cluster_sums(embedding, NEAREST, PLAIN, centres, radii, 0.25)
    releases = zip(tapes[0].draws, tapes[1].draws, rows.claim().releases, strict=True)
    return [movement(draw, other) / line.sensitivity for draw, other, line in releases]


@pytest.mark.parametrize("stored", [np.array, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("delta", [1e-6, 0.0])
@settings(max_examples=15)
@given(
    added=arrays(float, st.tuples(st.integers(1, 3), st.just(D)), elements=CELLS),
    radius=SIZES | st.sampled_from([0.0, 1e-320, -1.0]),
    distance=SIZES,
    stretch=SIZES,
)
# A step of this radius is below the normal floats, and so is the square of the next one.
@example(added=np.ones((1, D)), radius=2.0**-1038 * 0.51, distance=1.0, stretch=1.0)
@example(added=np.ones((1, D)), radius=1e-200, distance=1e-180, stretch=1e200)
def test_any_added_person(stored, delta, added, radius, distance, stretch):
    assert max(movements(added, stored, delta, radius, distance, stretch)) <= 1 + 1e-8


@pytest.mark.parametrize("delta", [1e-6, 0.0])
def test_a_far_row_with_equal_cells_nearly_reaches_each_sensitivity(delta):
    with_offset = 0.99**0.5 if delta else (0.9 * D**0.5 + 0.6) / (D + 2) ** 0.5
    moved = movements(np.full((2, D), 9.0), np.array, delta, radius=0.1)
    assert moved == pytest.approx([1, 1, with_offset, with_offset], rel=1e-4)


@pytest.mark.parametrize("stored", [np.array, sparse.csr_array], ids=["dense", "sparse"])
def test_a_row_adds_its_offset_a_count_and_its_distance(stored):
    """The missing value counts as 0 when the row is labelled, and has no offset from its cluster's centre."""
    tape = Tape(0)
    rows = opened(stored([[-0.6, np.nan, 0.0]]), tape)
    rows.cluster_sums(IDENTITY, NEAREST, PLAIN, CENTRES, 0.6 * ONES[:2], 1)
    expected = [[0] * 5, [-0.45, 0, 0, 0.3, -0.15]]
    assert tape.draws[0].exact.numpy() == pytest.approx(np.array(expected), abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"classifier": replace(NEAREST, labels=torch.tensor([0, 2]))},
        {"classifier": replace(NEAREST, labels=torch.tensor([0, -1]))},
        {"scaling": Scaling.about(0 * ONES, 0.0)},
        {"centres": CENTRES[:1]},
        {"radii": ONES[:1]},
        {"radii": ONES[:2] * np.nan},
    ],
)
def test_unfit_arguments_are_refused_whatever_the_rows(change):
    arguments = {"classifier": NEAREST, "scaling": PLAIN, "centres": CENTRES, "radii": ONES[:2]}
    with pytest.raises(RuntimeError, match="A query needs"):
        opened(OTHERS[:0], Tape(0)).cluster_sums(IDENTITY, **arguments | change, share=1)


@pytest.mark.parametrize("n_columns", [1, 2])
def test_equal_rows_with_hardly_any_noise_do_not_stop_the_run_after_its_charge(n_columns):
    """A landmark's step is then lost to rounding, and has the length 0."""
    X = np.zeros((3000, n_columns))
    result = nt.private_cluster(X, "auto", epsilon=1e4, delta=0, bounds=(0, None), log=[0], seed=42)
    assert result.centres == pytest.approx(0 * result.centres, abs=1e-3)


def test_rows_that_all_lie_at_the_origin_do_not_stop_the_run_after_its_charge():
    result = nt.private_cluster(np.zeros((600, 9)), 2, unit=nt.Row(1), epsilon=1e4, delta=1e-6, seed=0)
    assert result.centres == pytest.approx(0 * result.centres, abs=1e-3)
