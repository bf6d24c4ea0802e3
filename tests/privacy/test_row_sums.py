"""Every query on rows has the same bits however the rows are read, and keeps to its sensitivity."""

import inspect
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from unittest.mock import patch

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.audit.faults import movement
from npm_toolkit.audit.tape import Tape
from npm_toolkit.data.matrix import blocks, inputs, passes
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.data.schema import Schema
from npm_toolkit.privacy import integers
from npm_toolkit.privacy.codes import Classifier, Embedding
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd import lengths

D = 9
SHARE = 0.004
RNG = np.random.default_rng(0)
ROWS = RNG.normal(0, 0.3, (150, D)) * (RNG.random((150, D)) < 0.6)
ROWS[:40] *= 10 ** RNG.uniform(-320, 139, (40, 1))
ROWS[40:50] = np.r_[1e139 * np.eye(D), np.zeros((1, D))]
ROWS[50:60] = ROWS[60]
ROWS[RNG.random(ROWS.shape) < 0.03] = np.nan
PEOPLE = RNG.integers(60, size=len(ROWS))


@dataclass(frozen=True)
class Kind:
    is_sparse: bool = False
    grouped: bool = False
    steps: int | None = None


KINDS = {
    "dense": Kind(),
    "coarse": Kind(steps=300),
    "grouped": Kind(grouped=True),
    "sparse": Kind(is_sparse=True),
    "sparse and grouped": Kind(is_sparse=True, grouped=True),
}


def ask_everything(open_handle, kind, device):
    """Make every query, of plain, centred, normalized and embedded rows. Return the handles."""
    rng = np.random.default_rng(1)

    def public(*shape):
        return torch.tensor(rng.normal(size=shape), device=device)

    ones = public(D) ** 0
    axes = torch.tensor(np.linalg.qr(rng.normal(size=(D, D))).Q, device=device)
    # Two landmarks are equal, and so are two forms, so that rows tie.
    landmarks = torch.tensor(np.linalg.qr(rng.normal(size=(11, 4))).Q[[0, *range(11)]], device=device)
    landmarks /= torch.tensor(np.linalg.norm(landmarks.cpu(), axis=1, keepdims=True), device=device)
    forms = landmarks[:3, :, None] * landmarks[:3, None]
    by_vote = Classifier(landmarks, torch.arange(12, device=device) % 3, 3)
    embedding = Embedding(axes[:, :4], Scaling.about(0.1 * public(D)), 1.0, by_direction=True)
    centred = Scaling(-2 * ones, 1e200 * ones, 0.1 * public(D), 1.5 * ones)
    far = Scaling(-2 * ones, 9 * ones, public(D), ones, torch.where(public(D) > 0, 3 * ones, torch.nan))
    by_distance = replace(by_vote, landmarks=0.3 * landmarks, by_distance=True)
    unnormalized = replace(embedding, by_direction=False, scaling=centred)
    centres = 0.3 * public(3, D)
    radii = 0.05 + public(12).abs() / 3

    rows = open_handle(schema=Schema(allows_missing=True))
    rows.count(SHARE)
    for scaling in centred, far:
        rows.cell_histogram(scaling, D, 6, 1, SHARE)
        rows.cell_histogram(scaling, D, 6, 2, SHARE)
        rows.circle_sums(scaling, D, SHARE)
        rows.cell_moments(scaling, D, SHARE)
    complete = rows.complete()
    complete.count(SHARE)
    complete.cell_moments(centred, D, SHARE)
    complete.scaled(centred, 1.0).moments(SHARE, SHARE)
    marked = rows.marked(np.array([0, 4]))
    marked.scaled(Scaling.about(0.1 * public(D + 2)), 1.0).moments(SHARE, SHARE)
    for view in rows, rows.scaled(centred, 1.0), rows.scaled(far, 0.7).directions():
        view = view.coarse(kind.steps) if kind.steps else view
        edges = 2 ** torch.arange(-5.0, 5, dtype=torch.float64, device=device)
        view.length_histogram(edges, SHARE)
        view.length_histogram(edges, SHARE, ahead=False)
        view.total(SHARE)
        view.gram(SHARE)
        view.moments(SHARE, SHARE)
        view.moments(SHARE, SHARE, diagonal=True)
        if view.pure:
            view.direction_sampler()(axes[:, :3], SHARE)
        view.power_step(axes[:, :3], 0.3, SHARE)
        view.projected_gram(axes[:, :3], SHARE)
        view.projected_squares(axes[:, :3], SHARE)
        view.direction_sums(axes[[0, 0, 1, 2]], SHARE)
    rows.cluster_sums(embedding, by_vote, centred, centres, radii[:3], SHARE)
    rows.cluster_sums(replace(unnormalized, scaling=far), by_distance, far, centres, radii[:3], SHARE)
    complete.cluster_sums(unnormalized, by_distance, centred, centres, 9 * radii[:3], SHARE)
    for view in rows, complete:
        points = view.embedded(unnormalized)
        points.offset_sums(by_distance.landmarks, radii, SHARE)
        points.nearest_counts(by_distance.landmarks, SHARE)
    points = rows.embedded(embedding).directions()
    points.offset_sums(landmarks, radii, SHARE)
    points.code_gram(landmarks, SHARE)
    points.cluster_moments(forms, SHARE)

    own = Schema(tuple(range(D - 1)), allows_missing=True)
    further = open_handle(schema=own, further=Schema((D - 1,), allows_missing=True))
    shorter = Embedding(axes[1:, :4], Scaling.about(0.1 * ones[1:]), 1.0)
    further.cluster_totals(shorter, replace(by_vote, forms=forms), -ones[:1], ones[:1], SHARE)
    shorter = replace(shorter, scaling=Scaling.about(0.1 * ones[1:], 1.5))
    further.cluster_totals(shorter, by_distance, -ones[:1], ones[:1], SHARE)
    return rows, further


def answers(kind, device, cells=ROWS, people=PEOPLE, delta=0.0, on_dask=False):
    """Return each query's line of the receipt, and its draw of noise."""
    X = sparse.csr_array(cells) if kind.is_sparse else cells
    groups = people if kind.grouped else False
    if on_dask and kind.grouped:
        X = dask.dataframe.from_pandas(pd.DataFrame(cells).assign(person=people), 3)
        groups = "person"
    elif on_dask:
        X = dask.array.from_array(cells, ((1, 0, 100, len(cells) - 101), D))
        X = X.map_blocks(sparse.csr_array) if kind.is_sparse else X
    tape = Tape(0)
    parameters = PrivacyParameters(1, delta, seed=tape)
    open_handle = partial(ProtectedRows, X, nt.Row(1), parameters, device, groups, allow_unusable=True)
    lines = [line for rows in ask_everything(open_handle, kind, device) for line in rows.claim().releases]
    return list(zip(lines, tape.draws, strict=True))


expected_answers = cache(answers)


def assert_same_bits(found, expected):
    pairs = zip(found, expected, strict=True)
    assert [line.name for (line, draw), (_, other) in pairs if not draw.exact.equal(other.exact)] == []


@contextmanager
def small_pieces(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with (
            patch.object(passes, "BLOCK_BYTES", 8 * D * 37),
            patch.object(blocks, "CACHED_BYTES", 0),
            patch.multiple(inputs, CHUNK=D * 75, BLOCK_BYTES=8000),
            patch.object(integers, "MOST_ROWS", 50),
        ):
            yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def nothing_kept():
    with (
        patch.object(passes, "free_bytes", return_value=0),
        patch.object(ProtectedRows, "_has_room", return_value=False),
    ):
        yield


ROUTES = {
    "plain": nullcontext,
    "small blocks": partial(small_pieces, 1),
    "threads": partial(small_pieces, 2),
    "compiled": partial(patch, "npm_toolkit.privacy.rows.BLOCK_CELLS", 0),
    "nothing kept": nothing_kept,
}


def test_every_query_is_asked():
    views = {"sample", "scaled", "coarse", "directions", "embedded"}
    methods = {name for name, method in vars(ProtectedRows).items() if inspect.isfunction(method)}
    asked = set(ask_everything.__code__.co_names)
    assert {name for name in methods - views - asked if not name.startswith("_")} == set()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_any_order_and_route_give_the_same_bits(kind, route, device):
    expected = expected_answers(kind, device)
    order = np.random.default_rng(len(route)).permutation(len(ROWS))
    with ROUTES[route]():
        assert_same_bits(answers(kind, device, np.asfortranarray(ROWS[order]), PEOPLE[order]), expected)


@pytest.mark.parametrize("name", ["dense", "coarse", "grouped", "sparse"])
def test_dask_partitions_give_the_same_bits(name):
    with dask.config.set(scheduler="synchronous"):
        assert_same_bits(answers(KINDS[name], "cpu", on_dask=True), expected_answers(KINDS[name], "cpu"))


def test_either_product_of_bytes_gives_the_same_bits(device, monkeypatch):
    monkeypatch.setattr(integers, "multiplies_int8", lambda device: True)
    in_int8 = answers(KINDS["coarse"], device)
    monkeypatch.setattr(integers, "multiplies_int8", lambda device: False)
    assert_same_bits(in_int8, answers(KINDS["coarse"], device))


@pytest.mark.parametrize("delta", [1e-6, 0.0])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_no_person_moves_a_query_past_its_sensitivity(kind, delta, device):
    """A row along an axis is the longest in L2, and one with equal cells in L1."""
    before = expected_answers(kind, device, delta=delta)
    furthest = np.zeros(len(before))
    for row in 1e139 * np.eye(D)[2], np.full(D, 1e9), np.full(D, 2**0.5 - 1), np.full(D, np.nan):
        added = np.tile(row, (7 if kind.grouped else 1, 1))
        after = answers(kind, device, np.r_[added, ROWS], np.r_[[-1] * len(added), PEOPLE], delta)
        pairs = zip(before, after, strict=True)
        moved = [movement(draw, other) / line.sensitivity for (line, draw), (_, other) in pairs]
        furthest = np.maximum(furthest, moved)
    assert [line.name for (line, _), most in zip(before, furthest, strict=True) if most > 1 + 1e-12] == []
    assert np.median(furthest) > 0.8


@pytest.mark.parametrize(
    "stored",
    [
        np.array,
        sparse.csr_array,
    ],
)
def test_a_cell_that_its_scaling_overflows_keeps_the_sensitivity(stored, device):
    centre = torch.tensor([1e130, 0], dtype=torch.float64, device=device)
    tape = Tape(0)
    rows = ProtectedRows(stored([[1e139, 1]]), nt.Row(1), PrivacyParameters(1, 1e-6, seed=tape), device)
    rows.scaled(Scaling.about(centre, 1e170), 1).moments(0.5, 0.5)
    assert [float(draw.exact.norm()) <= 1 for draw in tape.draws] == [True, True]


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_a_rows_repeated_coordinates_are_summed_whatever_the_other_rows(layout):
    def first_row(columns):
        values = np.r_[1e17, -1e17, np.zeros(17), 1, 1, 1]
        matrix = sparse.csr_array((values, [0] * 20 + columns, [0, 20, 22]), shape=(2, 2))
        return inputs.as_rows(matrix.asformat(layout)).stack(lambda block: block.dense())[0]

    assert first_row([0, 1]).equal(first_row([1, 0]))


def rounding_error(X, epsilon, device):
    """Return the larger of the usual rounding errors in Σ xxᵀ and on its diagonal, and the noise."""
    X = X * (0.9 / np.linalg.norm(X, axis=1).max())
    tape = Tape(0)
    with patch.object(lengths, "BLOCK_CELLS", 1):
        nt.private_svd(
            X, 2, unit=nt.Row(1), epsilon=epsilon, delta=1e-6, method="covariance", seed=tape, device=device
        )
    squares = (tape.draws[-1].exact.cpu().numpy() - X.T @ X) ** 2
    return max(squares.mean(), squares.diagonal().mean()) ** 0.5, tape.draws[-1].scale


def test_rounding_stays_under_the_noise_and_vanishes_as_the_budget_grows(device):
    X = np.random.default_rng(0).normal(size=(20_000, 128))
    errors, noise = np.transpose([rounding_error(X, epsilon, device) for epsilon in (1, 30, 1e3, 1e5)])
    assert (errors < noise).all()
    assert errors[-1] < errors[0] / 1000


@pytest.mark.parametrize("values", [(-1, 1), (0, 1), (0, 1, 2)])
def test_rounding_stays_under_the_noise_for_cells_of_few_values(values, device):
    error, noise = rounding_error(np.random.default_rng(0).choice(values, (20_000, 128)), 10, device)
    assert error < noise
