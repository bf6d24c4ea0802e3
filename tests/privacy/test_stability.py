"""Public values that make everybody's term tie or vanish, which released noise would hardly ever do."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import npm_toolkit as nt
from npm_toolkit.audit import forms, neighbours
from npm_toolkit.audit.faults import movement
from npm_toolkit.audit.tape import Tape
from npm_toolkit.data.matrix import passes
from npm_toolkit.data.ratings.ids import Ids
from npm_toolkit.data.ratings.triples import RatingFormat
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.privacy import clipping
from npm_toolkit.privacy.codes import Classifier, Embedding
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.ratings import ProtectedRatings, PublicModel
from npm_toolkit.privacy.rows import ProtectedRows

RNG = np.random.default_rng(0)
AXES = torch.tensor(np.linalg.qr(RNG.normal(size=(15, 15))).Q)
# The rows lie in the span of the first three axes, and nothing else tells these landmarks apart.
ROWS = (torch.tensor(RNG.uniform(0.2, 0.5, size=(500, 3))) @ AXES[:, :3].T).numpy()
UNSEEN = AXES[:, 3:]
LANDMARKS = 0.8 * AXES[:, 0] + 0.6 * UNSEEN.T
ONES = torch.ones(15, dtype=torch.float64)
IDENTITY = Embedding(ONES.diag(), Scaling.about(0 * ONES), 1.0)
FORMS = 1e6 * LANDMARKS[:, :, None] * LANDMARKS[:, None]
BY_CODE = Classifier(LANDMARKS[:2], torch.arange(2), 2)
BY_FORM = Classifier(LANDMARKS[:2], torch.arange(2), 2, FORMS[:2])
BY_DISTANCE = Classifier(LANDMARKS[:2], torch.arange(2), 2, by_distance=True)


def moved(handle, pair, query):
    """Return how far a neighbour who is put first moves the release, in sensitivities."""
    tapes = Tape(0), Tape(0)
    with forms.UNEVEN.store(pair):
        for data, tape in zip(pair, tapes, strict=True):
            protected = handle(data, PrivacyParameters(1, 1e-6, seed=tape))
            query(protected)
    return movement(tapes[0].draws[0], tapes[1].draws[0]) / protected.claim().releases[0].sensitivity


def rows_moved(query):
    return moved(
        lambda X, parameters: ProtectedRows(X, nt.Row(1), parameters), neighbours.with_row(ROWS, 0), query
    )


def cluster_sums(rows, classifier):
    return rows.cluster_sums(IDENTITY, classifier, Scaling.about(0 * ONES), 0 * LANDMARKS[:2], ONES[:2], 1)


CHOICES = {
    "nearest direction": lambda rows: rows.direction_sums(LANDMARKS, 1),
    "nearest centre": lambda rows: rows.nearest_counts(LANDMARKS, 1),
    "offset from the nearest centre": lambda rows: rows.offset_sums(LANDMARKS, ONES[:12], 1),
    "a row's centre": lambda rows: cluster_sums(rows, BY_DISTANCE),
    "a code's entries": lambda rows: rows.code_gram(LANDMARKS, 1),
    "a code's vote": lambda rows: cluster_sums(rows, BY_CODE),
    "best form": lambda rows: rows.cluster_moments(FORMS, 1),
    "a row's subspace": lambda rows: cluster_sums(rows, BY_FORM),
}
RESCALINGS = {
    "power step": lambda rows: rows.power_step(UNSEEN, 1e-9, 1),
    "embedding": lambda rows: rows.embedded(replace(IDENTITY, axes=UNSEEN)).directions().total(1),
}
# A row of zeros counts itself. It lies at a cluster's centre, and one radius from a landmark.
OWN_TERMS = {
    "nearest centre": 1,
    "offset from the nearest centre": np.hypot(0.9, 0.3),
    **dict.fromkeys(["a row's centre", "a code's vote", "a row's subspace"], np.hypot(0.3, 0.3)),
}


@pytest.mark.parametrize("name", CHOICES | RESCALINGS)
def test_a_row_of_zeros_moves_no_other_term(name):
    own_term = OWN_TERMS.get(name, 0)
    assert rows_moved((CHOICES | RESCALINGS)[name]) == pytest.approx(own_term, abs=0, rel=1e-5)


def test_a_users_patterns_that_cancel_stay_short(monkeypatch):
    """Each user rates three items, whose patterns add up to 0 but for rounding."""
    patterns = torch.tensor([[0.1, 0.7], [0.2, -0.4], [-0.3, -0.3]], dtype=torch.float64)
    zeros = 0 * patterns[:, :1]
    ratings = np.arange(300) // 3, np.arange(300) % 3, np.ones(300)
    catalogue = Ids.from_text(["0", "1", "2"])

    def size():
        tape = Tape(0)
        users = ProtectedRatings(
            ratings, RatingFormat(), catalogue, 3, PrivacyParameters(1, 1e-6, seed=tape), torch.device("cpu")
        )
        users.solved(PublicModel(zeros, zeros, patterns, zeros, ONES[:1], 1.0)).user_moments(ONES[:4], 1)
        return float(tape.draws[0].exact[0, 1:3].norm())

    assert size() < 1e-9
    monkeypatch.setattr(clipping, "_MOST_MAGNIFICATION", 1e100)
    assert size() > 1


def test_an_embedding_keeps_the_spread_of_rows_far_from_the_origin():
    tape = Tape(0)
    rows = ProtectedRows(1e9 + ROWS, nt.Row(1), PrivacyParameters(1, 1e-6, seed=tape))
    rows.embedded(Embedding(AXES[:, :3], Scaling.about(1e9 * ONES), 1.0)).directions().gram(1)
    assert float(tape.draws[0].exact.trace()) == pytest.approx(len(ROWS), rel=2**-17)


def test_a_small_radius_about_one_shared_direction_magnifies_no_rounding(monkeypatch):
    """The added row leaves a block of one row, which column-major storage lays out another way."""
    direction = torch.tensor(np.random.default_rng(0).normal(size=35))
    direction /= direction.norm()
    pair = neighbours.with_row(np.linspace(1, 2, 3000)[:, None] * direction.numpy(), 0)
    ones = torch.ones_like(direction)
    tapes = Tape(0), Tape(0)
    monkeypatch.setattr(passes, "BLOCK_BYTES", 8 * pair[0].size // 2)
    with forms.COLUMN_MAJOR.store(pair) as stored:
        for data, tape in zip(stored, tapes, strict=True):
            rows = ProtectedRows(data, nt.Row(1), PrivacyParameters(1, 1e-6, seed=tape)).directions()
            rows.scaled(Scaling(-ones, ones, direction, ones), 1e-15).total(1)
    assert movement(tapes[0].draws[0], tapes[1].draws[0]) <= 1e-15 * (1 + 1e-8)


def test_a_cells_logarithm_has_the_same_bits_at_any_place():
    cells = torch.tensor(np.random.default_rng(0).lognormal(0, 5, size=(1000, 15)))
    scaling = Scaling(-np.inf * ONES, np.inf * ONES, 0 * ONES, ONES, 0 * ONES)
    for start in range(1, 17):
        assert torch.equal(scaling(cells[start:]), scaling(cells)[start:])
