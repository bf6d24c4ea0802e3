"""Each check fails when its fault is planted."""

import warnings
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch

from npm_toolkit.audit.cases import all_cases
from npm_toolkit.audit.report import QUICK_COPIES, audit_case, audit_release
from npm_toolkit.audit.single_releases import SINGLE_RELEASES
from npm_toolkit.audit.tape import Tape
from npm_toolkit.data.matrix import blocks, inputs, passes
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.privacy import budget, integers, row_sums, rows, user_sums, users
from npm_toolkit.privacy.budget import Budget
from npm_toolkit.privacy.edges import ProtectedEdges
from npm_toolkit.privacy.noise import Sampler
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.recommend.rating_model import RatingModel

CASES = {(case.name, case.delta > 0): replace(case, stored={}) for case in all_cases()}
POWER = CASES["SVD, Row, power", True]
COVARIANCE = CASES["SVD, Row, covariance, unrefined", True]
SELECTION = CASES["completion, biases, selection", True]
COARSE = [case for case in CASES.values() if "coarse grid" in case.name]
LONE_ITEM = replace(SELECTION, pairs={"a canary": SELECTION.pairs["an item rated by one user"]})


def faults(case, runs=0):
    return audit_case(case, runs, seed=0).faults


def first_pair(case):
    return replace(case, pairs=dict(islice(case.pairs.items(), 1)))


def followed_by(case, change):
    """The case, with `change` of (result, data) in place of its result."""
    return replace(case, function=lambda data, **options: change(case.function(data, **options), data))


def shrink_noise(monkeypatch, factor):
    add, direction, flip = Sampler.add, Sampler.direction, Sampler.flip
    monkeypatch.setattr(Sampler, "flip", lambda self, ones, n, scale: flip(self, ones, n, scale * factor))
    monkeypatch.setattr(
        Sampler, "add", lambda self, x, kind, scale, **kw: add(self, x, kind, scale * factor, **kw)
    )
    monkeypatch.setattr(
        Sampler, "direction", lambda self, score, scale: direction(self, score, scale * factor)
    )


@pytest.mark.parametrize("release", SINGLE_RELEASES[:-1], ids=lambda release: release.name)
def test_a_quarter_of_the_noise(release, monkeypatch):
    shrink_noise(monkeypatch, 1 / 4)
    finding = audit_release(release, QUICK_COPIES, seed=0)
    assert finding.lower_bound > finding.epsilon
    assert list(finding.faults) == ["noise"]


def test_almost_no_noise_shows_in_whole_runs(monkeypatch):
    shrink_noise(monkeypatch, 1 / 100)
    assert list(faults(first_pair(COVARIANCE), runs=20)) == ["noise"]


def test_half_of_the_selection_threshold(monkeypatch):
    threshold = budget.selection_threshold
    monkeypatch.setattr(budget, "selection_threshold", lambda *args: threshold(*args) / 2)
    assert list(audit_release(SINGLE_RELEASES[-1], QUICK_COPIES, seed=0).faults) == ["noise"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda tape: tape.add(torch.zeros(3).double(), "gaussian", 1.0),
        lambda tape: tape.add(torch.zeros(3).double(), "laplace", 1.0),
        lambda tape: tape.direction(torch.eye(3).double(), 1.0),
        lambda tape: tape.add_to_counts(torch.ones(1).double(), 1.0, ["key"], 1),
        lambda tape: tape.laplace(3),
        lambda tape: tape.gaussian(3),
    ],
)
def test_an_uncharged_release(draw):
    def and_draw(data, seed, **options):
        result = COVARIANCE.function(data, seed=seed, **options)
        draw(seed)
        return result

    assert "no line for it" in faults(replace(first_pair(COVARIANCE), function=and_draw))["receipt"]


def test_noise_that_bypasses_the_tape():
    def untaped(data, seed, **options):
        return COVARIANCE.function(data, seed=0, **options)

    assert "Draw 1 is missing" in faults(replace(COVARIANCE, function=untaped))["receipt"]


@pytest.mark.parametrize("gaussian", [True, False])
def test_a_release_undercharged_by_a_hundredth(gaussian, monkeypatch):
    scale = Budget._scale
    monkeypatch.setattr(Budget, "_scale", lambda *args: 0.99 * scale(*args))
    assert "add up to" in faults(first_pair(CASES["SVD, Row, power", gaussian]))["receipt"]


def test_a_receipt_that_overstates_the_noise(monkeypatch):
    charge = Budget._charge
    monkeypatch.setattr(Budget, "_charge", lambda *args: charge(*args) / 2)
    assert "Draw 1 is gaussian noise" in faults(first_pair(POWER))["receipt"]


def test_skipped_clipping_of_a_user(monkeypatch):
    monkeypatch.setattr(user_sums, "clip_factors", lambda norms, cap: torch.ones_like(norms))
    assert list(faults(SELECTION)) == ["sensitivity"]


@pytest.mark.parametrize(
    "case", [POWER, CASES["SVD, Row, exponential", False], *COARSE], ids=lambda case: case.name
)
def test_rows_checked_against_too_high_a_limit(case, monkeypatch):
    limits = integers.Grid.limits
    monkeypatch.setattr(integers.Grid, "limits", lambda *args: (1.1 * limits(*args)).floor())
    assert list(faults(first_pair(case))) == ["sensitivity"]


@pytest.mark.parametrize("case", COARSE, ids=lambda case: case.name)
def test_a_block_rescaled_so_that_its_wide_columns_fit_a_byte(case, monkeypatch):
    split = integers.split_bytes

    def rescaled(cells):
        return split((cells * (127 / max(int(cells.abs().max()), 127))).to(cells.dtype))

    monkeypatch.setattr(integers, "split_bytes", rescaled)
    assert list(faults(case)) == ["sensitivity"]


@pytest.mark.parametrize("gaussian", [True, False])
@pytest.mark.parametrize(
    ("term", "release"),
    [
        ("histogram", "columns' histograms"),
        ("circle", "locations and scales"),
        ("parabola", "columns' moments"),
    ],
)
def test_a_cell_that_counts_too_much(term, release, gaussian, monkeypatch):
    real = getattr(row_sums, term)
    monkeypatch.setattr(row_sums, term, lambda *args: 2 * real(*args))
    assert release in faults(first_pair(CASES["PCA, standardized, no bounds", gaussian]))["sensitivity"]


def test_variances_that_count_twice(monkeypatch):
    squares = row_sums.SparseRows.column_squares
    monkeypatch.setattr(row_sums.SparseRows, "column_squares", lambda self: squares(self) + squares(self))
    assert "'variances' moved" in faults(first_pair(CASES["PCA, sparse, power", True]))["sensitivity"]


def test_a_whole_pure_covariance_for_the_price_of_a_triangle(monkeypatch):
    release = Budget.release

    def whole(self, query, share, name):
        if name == "covariance":
            off_diagonal = 1 - torch.eye(3).double()[*torch.triu_indices(3, 3)]
            query = replace(query, value=query.value * (1 + off_diagonal))
        return release(self, query, share, name)

    monkeypatch.setattr(Budget, "release", whole)
    assert "'covariance' moved" in faults(first_pair(CASES["PCA, dense", False]))["sensitivity"]


def test_repeated_coordinates_left_unsummed(monkeypatch):
    monkeypatch.setattr(inputs, "_canonical", lambda matrix: matrix)
    assert "repeated sparse coordinates" in faults(COVARIANCE)["sensitivity"]


def test_a_skipped_cap_on_a_users_items(monkeypatch):
    monkeypatch.setattr(users, "capped", lambda ratings, cap: ratings)
    assert "keys of one user" in faults(SELECTION)["sensitivity"]


def test_a_leaked_id(monkeypatch):
    monkeypatch.setattr(budget, "selection_threshold", lambda *args: -1e9)
    assert "holds an id of the canary user" in faults(LONE_ITEM)["leak"]


def test_an_id_that_leaks_only_as_the_width_of_a_saved_array():
    def leaky(model, data):
        class Leaky(RatingModel):
            def save(self, path):
                np.savez(path, items=np.array(data[1], dtype=str)[-1:])

        return Leaky(model._fit)

    assert "file.items depends on something" in faults(followed_by(LONE_ITEM, leaky))["leak"]


def warn_of_count(result, data):
    warnings.warn(f"Only {data.shape[0]} rows.", MostlyNoiseWarning, stacklevel=1)
    return result


@pytest.mark.parametrize(
    ("leak", "where"),
    [
        (lambda result, data: replace(result, noise_floor=1 / (1 + data.shape[0])), "result.noise_floor"),
        (
            lambda result, data: replace(result, left_vectors=torch.zeros(data.shape[0])[:0]),
            "result.left_vectors",
        ),
        (warn_of_count, "warnings"),
    ],
)
def test_a_leaked_row_count(leak, where):
    assert where in faults(followed_by(first_pair(COVARIANCE), leak))["leak"]


def test_a_method_chosen_from_the_row_count():
    def choose(data, **options):
        return (POWER if data.shape[0] else COVARIANCE).function(data, **options)

    assert "Which releases are made" in faults(replace(POWER, function=choose))["leak"]


def test_power_steps_that_read_the_hubs_pairs_too(monkeypatch):
    split = ProtectedEdges.split

    def overlapping(self, order, n_hubs):
        flipped, others = split(self, order, n_hubs)
        first = order[: others.n_rows]
        return flipped, others._view(_rows=inputs.open_rows(self._graph[first][:, first]))

    monkeypatch.setattr(ProtectedEdges, "split", overlapping)
    assert "has paid for" in faults(CASES["SVD, Edge, auto, some hubs", True])["sensitivity"]


def test_a_sample_that_goes_by_position(monkeypatch):
    monkeypatch.setattr(Tape, "coins", lambda self, count, chance: np.arange(count) % 5 > 0)
    assert "sensitivity" in faults(CASES["PCA, from a sample", True])


def test_a_sample_that_counts_rows_and_not_people(monkeypatch):
    taken = passes.Part.taken
    monkeypatch.setattr(passes.Part, "taken", lambda *args: replace(taken(*args), counts=None))
    assert "sensitivity" in faults(CASES["PCA, from a sample, by person", True])


def test_sums_taken_ahead_and_released_for_a_shorter_radius(monkeypatch):
    on = ProtectedRows._on
    monkeypatch.setattr(
        ProtectedRows, "_on", lambda self, *a, **kw: on(self, *a, **kw)._view(_ahead=self._ahead)
    )
    assert "moved by" in faults(CASES["PCA, from a sample whose radius is replaced", True])["sensitivity"]


def test_complete_rows_that_lose_their_persons_weight(monkeypatch):
    complete = blocks.DenseBlock.complete

    def unweighted(block):
        kept = complete(block)
        return replace(kept, counts=torch.ones_like(kept.row_counts))

    monkeypatch.setattr(blocks.DenseBlock, "complete", unweighted)
    assert "'row count' moved" in faults(CASES["PCA of complete rows, by person", True])["sensitivity"]


@pytest.mark.parametrize("gaussian", [True, False])
def test_weights_of_an_offset_that_add_up_to_too_much(gaussian, monkeypatch):
    monkeypatch.setattr(rows, "OFFSET_WEIGHTS", (2, 2, 2))
    case = first_pair(CASES["clustering, Row, by distance", gaussian])
    assert "'centres and sizes' moved" in faults(case)["sensitivity"]


def test_a_clusters_rows_that_lose_their_persons_weight(monkeypatch):
    taken = blocks.DenseBlock.taken
    monkeypatch.setattr(blocks.DenseBlock, "taken", lambda *args: replace(taken(*args), counts=None))
    case = first_pair(CASES["clustering of a table, by person", True])
    assert "'centres and sizes' moved" in faults(case)["sensitivity"]


def test_landmarks_matched_to_the_wrong_rows(monkeypatch):
    nearest = rows.nearest_centre
    monkeypatch.setattr(rows, "nearest_centre", lambda *args: nearest(*args).sort().values)
    case = CASES["clustering, Row, by distance", True]
    assert (
        "'landmarks' moved" in faults(replace(case, pairs={"huge": case.pairs["a huge row"]}))["sensitivity"]
    )


def test_gaps_that_count_rows_and_not_people(monkeypatch):
    counts = ProtectedRows.nearest_counts

    def unweighted(*args):
        with monkeypatch.context() as inner:
            inner.setattr(rows, "weights", lambda t: torch.full_like(t, row_sums.WEIGHT_STEPS))
            return counts(*args)

    monkeypatch.setattr(ProtectedRows, "nearest_counts", unweighted)
    case = CASES["clustering of a table, by person, complete rows, auto", True]
    assert "'gaps' moved" in faults(first_pair(case))["sensitivity"]


def test_marks_that_are_read_from_the_next_row(monkeypatch):
    marked = blocks.DenseBlock.marked

    def shifted(block, columns):
        cells = marked(block, columns).stored
        cells[:, block.width :] = cells[:, block.width :].roll(1, 0)
        return replace(block, stored=cells)

    monkeypatch.setattr(blocks.DenseBlock, "marked", shifted)
    case = CASES["PCA of a table, by person", True]
    table, _ = case.pairs["a person far outside the bounds"]
    # The added person's rows lie between those of the others.
    pair = table, pd.concat([table, table[::7].assign(a=np.nan, person="added")]).sort_index(kind="stable")
    assert "sensitivity" in faults(replace(case, pairs={"a scattered person": pair}))
