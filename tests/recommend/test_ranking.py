import pickle
import warnings
from pathlib import Path

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.diagnostics.ranking import top_n
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.recommend import ranking_mechanism as mechanism

N, M = 3000, 80
OWN = np.arange(N)[:, None] % 4 == np.arange(M) % 4
SEEN = np.random.default_rng(0).random((N, M)) < np.where(OWN, 0.35, 0.02)
EVENTS = np.nonzero(SEEN)
FRAME = pd.DataFrame({"item_id": EVENTS[1], "user_id": EVENTS[0], "timestamp": 1_500_000_000})


def private(events=EVENTS, **options):
    return nt.private_recommender(
        events, **{"epsilon": 4, "delta": 1e-6, "items": range(M), "seed": 0} | options
    )


def in_own_group(model):
    return np.take_along_axis(OWN[:500], np.array(model.recommend(range(500), 5), int), axis=1).mean()


def test_the_plain_fit_finds_the_tastes_and_a_low_rank(device):
    model = nt.recommender(EVENTS, seed=0, device=device)
    assert in_own_group(model) > 0.97
    assert model.rank <= 16
    assert model.trace[-1].coherence >= 1
    assert not SEEN[7, model.recommend(7)].any()


def test_a_rank_chosen_on_part_of_the_catalogue_finds_the_tastes(monkeypatch):
    monkeypatch.setattr("npm_toolkit.recommend.plain_ranking._TEST_ITEMS", M // 2)
    assert in_own_group(nt.recommender(EVENTS, seed=0)) > 0.97


def test_scores_are_those_of_a_dense_svd():
    weights = (SEEN.sum(axis=0) + 1.0) ** -0.4
    rows = SEEN * weights / np.linalg.norm(SEEN * weights, axis=1, keepdims=True).clip(1e-9)
    _, values, vectors = np.linalg.svd(rows, full_matrices=False)
    expected = rows[5] @ vectors[:4].T * (1 - values[4] ** 2 / values[:4] ** 2) @ vectors[:4] / weights
    np.testing.assert_allclose(
        nt.recommender(EVENTS, rank=4, seed=0).predict(5, range(M)), expected, atol=0.05
    )


@pytest.mark.parametrize("options", [{}, {"items": None}, {"rank": 4}])
def test_the_private_fit_finds_the_tastes(options, device):
    with warnings.catch_warnings():
        warnings.simplefilter("error", MostlyNoiseWarning)
        model = private(device=device, **options)
    assert not len(model.user_ids)
    assert in_own_group(model.fold_in(EVENTS, device=device)) > 0.95
    assert sum(release.share for release in model.receipt.releases) == pytest.approx(1)


def test_more_budget_gives_no_worse_lists_and_nears_the_plain_fit():
    rng = np.random.default_rng(0)
    appeal = rng.normal(size=(500, 6)) @ rng.normal(size=(6, 300)) / 2 + rng.normal(size=300) / 2
    chosen = appeal + rng.gumbel(size=appeal.shape) > 3
    held = chosen & (rng.random(chosen.shape) < 0.3)
    seen = np.nonzero(chosen & ~held)

    def ndcg(model):
        return top_n(model.fold_in(seen), np.nonzero(held), 10)["ndcg"]

    scores = np.array([ndcg(private(seen, epsilon=each, items=range(300))) for each in (10, 100, 1e4)])
    assert (np.diff(scores) > -0.02 * scores[-1]).all()
    assert scores[-1] > 0.96 * ndcg(nt.recommender(seen, seed=0))


def test_clicks_without_tastes_give_the_popular_items_and_say_so():
    chosen = np.random.default_rng(0).random((N, M)) < 0.5 / np.arange(1, M + 1) ** 0.7
    with pytest.warns(MostlyNoiseWarning, match="little more than"):
        model = private(np.nonzero(chosen), epsilon=1).fold_in((["me"], [50]))
    assert list(model.recommend("me", 2)) == [0, 1]


def test_items_past_the_head_are_placed_by_a_power_step(monkeypatch, device):
    monkeypatch.setattr(mechanism, "GRAM_COLUMNS", 30)
    model = private(device=device)
    assert model.trace[-1].stage == "power"
    assert np.mean([model.similar_items(item, 3) % 4 == item % 4 for item in range(M)]) > 0.95


@pytest.mark.parametrize("events", [EVENTS, ([], [])])
def test_a_model_that_is_only_popularity_says_so(events):
    with pytest.warns(MostlyNoiseWarning, match="little more than.*empty"):
        model = private(events, epsilon=0.01).fold_in((["me"], [0]))
    assert not len(model.popular_items())
    assert not len(model.recommend("me"))
    assert list(model.recommend("me", repeats=True)) == [0]


def test_items_that_nobody_chose_are_not_listed(tmp_path):
    private(items=range(20_000)).save(tmp_path / "m.npz")
    model = nt.load_model(tmp_path / "m.npz").fold_in(EVENTS)
    popular = model.popular_items(300)
    assert set(range(M)) <= set(popular)
    assert np.mean(popular >= M) < 0.12
    assert {*model.recommend(0, 300), *model.similar_items(0, 300)} <= set(popular)
    assert set(model.item_table().query("bias > 0")["item"]) == set(popular)


@pytest.mark.parametrize("form", ["frame", "counts", "repeats", "sparse", "ratings", "dask"])
def test_every_form_of_events_gives_one_model(form):
    users, items = (np.r_[each, each[:500]] for each in EVENTS)
    others = np.nonzero(~SEEN[:50])
    more = tuple(np.r_[a, b] for a, b in zip(EVENTS, others, strict=True))
    marks = np.r_[np.full(len(EVENTS[0]), 4), np.zeros(len(others[0]))]
    events, options = {
        "frame": (FRAME, {}),
        "counts": ((*more, marks), {}),
        "repeats": ((users, items), {}),
        "sparse": (sparse.csr_array(SEEN), {"items": None}),
        "ratings": ((*more, marks - 2), {"min_rating": 1}),
        "dask": (dask.dataframe.from_pandas(FRAME.assign(plays=3).drop(columns="timestamp"), 3), {}),
    }[form]
    np.testing.assert_allclose(private(events, **options).item_table(), private().item_table(), atol=1e-3)


def test_the_exported_table_scores_as_documented_and_a_file_keeps_all(tmp_path):
    model = private()
    model.save(tmp_path / "m.npz")
    table = nt.load_model(tmp_path / "m.npz").item_table().set_index("item")
    factors, weights = table.filter(like="factor"), table.loc[[0, 4, 9], "weight"]
    user = weights**2 @ factors.loc[weights.index] / np.linalg.norm(weights)
    mine = pickle.loads(pickle.dumps(model.fold_in((["me"] * 3, [0, 4, 9]))))
    np.testing.assert_allclose(mine.predict("me", table.index), table["bias"] + factors @ user, atol=1e-5)
    with pytest.raises(ValueError, match="users folded in"):
        mine.save(tmp_path / "m.npz")


@pytest.mark.parametrize("progress", [False, True])
def test_progress_is_shown_on_request_and_changes_nothing(progress, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    pd.testing.assert_frame_equal(private(progress=progress).item_table(), private().item_table())
    assert ("Private recommender" in capsys.readouterr().err) == progress


def test_a_stored_model_of_format_2_opens():
    model = nt.load_model(Path(__file__).parent / "fixtures" / "version-2-ranking.npz")
    assert list(model.recommend("cy", 1)) == ["cup"]


def test_who_is_protected_is_named_or_declared():
    assert private(FRAME).receipt.protected_column == "user_id"
    with pytest.raises(ValueError, match=r"columns=\('a', 'b'\)"):
        private(pd.DataFrame({"a": EVENTS[0], "b": EVENTS[1]}))


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        (([1], [1], [-2]), {}, "min_rating"),
        (([1], [1]), {"min_rating": 3}, "needs a column of ratings"),
        (([1], [1], [2]), {"min_rating": 3}, "no events"),
        (np.column_stack(EVENTS), {}, "rows of pairs"),
    ],
)
def test_mistakes_are_named(events, options, message):
    with pytest.raises(ValueError, match=message):
        nt.recommender(events, **options)
