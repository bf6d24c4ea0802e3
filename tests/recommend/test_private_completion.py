import pickle
from dataclasses import replace

import cloudpickle
import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import npm_toolkit as nt
from npm_toolkit.data.executor import Executor
from npm_toolkit.data.ratings import user_blocks
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.diagnostics.completion import prediction_errors
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.privacy import user_sums
from npm_toolkit.privacy.budget import Budget
from npm_toolkit.privacy.users import capped
from npm_toolkit.reading.rating_input import as_ratings


def frame(*size, **settings):
    users, items, stars = nt.datasets.ratings(*size, seed=0, **settings)
    return pd.DataFrame({"user": users, "item": items, "rating": stars})


LARGE, SMALL, EMPTY = frame(3000, 300, 100_000), frame(400, 20, 3000), frame(400, 20, 3000)[:0]
# Settings that lead `SMALL` down each path.
PATHS = {
    "biases": {"epsilon": 1, "rank": 0, "items": range(20)},
    "power": {"epsilon": 1, "rank": 2, "items": range(20)},
    "power, with patterns": {"epsilon": 10, "items": range(200)},
    "item-item": {"epsilon": 20, "items": range(20)},
    "item-item, selecting": {"epsilon": 20, "max_items_per_user": 6},
}


def fit(ratings, **settings):
    defaults = {"rating_range": (1, 5), "epsilon": 1, "delta": 1e-6, "seed": 0}
    return nt.private_complete(ratings, **defaults | settings)


def scores(ratings, **settings):
    train, test = ratings[10_000:], ratings[:10_000]
    model = fit(train, items=range(300), **settings)
    return model, prediction_errors(model.fold_in(train), test)


def saved(model, folder):
    model.save(folder / "model")
    return (folder / "model").read_bytes()


def assert_close(first, second):
    assert list(first.item_ids) == list(second.item_ids)
    tables = (
        model.fold_in(SMALL).predict_interval(SMALL["user"], SMALL["item"]) for model in (first, second)
    )
    pd.testing.assert_frame_equal(*tables, atol=1e-6, rtol=0)
    np.testing.assert_allclose(first.item_factors, second.item_factors, atol=1e-6)


@pytest.mark.parametrize(("epsilon", "method", "gain"), [(0.2, "biases", 0), (3, "power", 0.1)])
def test_the_method_suits_the_budget(epsilon, method, gain, device):
    model, errors = scores(LARGE, epsilon=epsilon, device=device)
    assert model.method == method
    assert errors.rmse <= scores(LARGE, epsilon=epsilon, rank=0, device=device)[1].rmse - gain + 1e-6
    assert errors.rmse < errors.baseline_rmse
    assert 0.86 < errors.coverage < 0.96
    assert sum(release.share for release in model.receipt.releases) == pytest.approx(1)


@pytest.mark.parametrize(("epsilon", "runs"), [(1, 3), (8, 1)])
def test_factors_do_no_harm_where_there_are_none(epsilon, runs):
    plain = frame(3000, 300, 100_000, rank=0)
    default, biases = (
        np.mean([scores(plain, epsilon=epsilon, rank=rank, seed=seed)[1].rmse for seed in range(runs)])
        for rank in (None, 0)
    )
    assert default < biases + 0.005


def choosy(n_users, n_items, per_user):
    """Return training and test ratings by users who choose the items that suit their tastes."""
    rng = np.random.default_rng(0)
    tastes = rng.normal(size=(n_users, 3)) @ rng.normal(size=(3, n_items)) / 3
    appeal = 2 * tastes - np.log(np.arange(n_items) + 10) + rng.gumbel(size=tastes.shape)
    users, items = np.nonzero(appeal.argsort(axis=1).argsort(axis=1) >= n_items - per_user)
    stars = 3 + rng.normal(0, 0.3, n_users)[users] + rng.normal(0, 0.4, n_items)[items] + tastes[users, items]
    stars = rng.normal(stars, 0.7).round().clip(1, 5)
    ratings = pd.DataFrame({"user": users, "item": items, "rating": stars}).sample(frac=1, random_state=0)
    return ratings[len(ratings) // 5 :], ratings[: len(ratings) // 5]


def noisy_item_means(train, test, n_items, scale):
    """Return the RMSE of the plain mechanism: each item's sum and count, with Gaussian noise."""
    rng = np.random.default_rng(0)
    weights = train.groupby("user")["rating"].transform("size") ** -0.5
    sums, counts = (
        rng.normal(np.bincount(train["item"], weights * cells, n_items), 2**0.5 * scale)
        for cells in ((train["rating"] - 3) / 2, 1)
    )
    means = 3 + 2 * sums / (counts.clip(0) + 3 * scale + 0.5)
    biases = (train["rating"] - means[train["item"]]).groupby(train["user"]).mean()
    guesses = means[test["item"]] + biases.reindex(test["user"], fill_value=0).to_numpy()
    return np.sqrt(np.mean((guesses.clip(1, 5) - test["rating"]) ** 2))


@pytest.mark.parametrize(
    "size", [(300, 300, 25), (1000, 120, 8), (600, 30, 20)], ids=["wide", "thin", "dense"]
)
def test_more_budget_leads_from_noisy_item_means_to_the_fit_without_privacy(size):
    train, test = choosy(*size)
    errors = []
    for epsilon in 1, 30, 10_000:
        model = fit(train, epsilon=epsilon, items=range(size[1]))
        errors.append(prediction_errors(model.fold_in(train), test).rmse)
        count = model.receipt.releases[0]
        assert errors[-1] < noisy_item_means(train, test, size[1], count.scale * count.share**0.5)
    assert np.diff(errors).max() < 0.01 * errors[-1]
    assert errors[-1] < 1.03 * prediction_errors(nt.complete(train, seed=0), test).rmse


def test_the_choice_of_items_alone_shows_a_users_taste():
    train, test = choosy(300, 300, 25)
    model = fit(train, epsilon=1000, items=range(300))
    # Each rating is replaced by what a stranger would give, so only the choice of items is the user's own.
    chosen = model.fold_in(train.assign(rating=model.predict("stranger", train["item"])))
    stranger = model.predict("stranger", test["item"])
    shifts = chosen.predict(test["user"], test["item"]) - stranger
    assert np.corrcoef(shifts, test["rating"] - stranger)[0, 1] > 0.1


@pytest.mark.parametrize("cap", [0.1, 3, 1000])
def test_each_users_gradients_are_clipped_by_their_exact_norm(cap):
    ratings = as_ratings(SMALL[:200])
    block = Observed.by_user(ratings, ratings.values, torch.device("cpu"))
    shapes = 200, 200, (block.n_rows, 3), (block.n_rows, 2, 3), (block.n_columns, 3)
    rng = np.random.default_rng(0)
    w, e, z, B, d = arrays = [rng.normal(size=shape) for shape in shapes]
    terms = np.zeros((block.n_rows, block.n_columns, 3))
    for j, (user, item) in enumerate(zip(ratings.users, ratings.items, strict=True)):
        terms[user, item] = w[j] * (e[j] * z[user] - [0, *B[user] @ d[item]])
    expected = np.tensordot(np.minimum(1, cap / np.linalg.norm(terms, axis=(1, 2))), terms, 1)
    parts = user_sums.Gradient(*map(torch.from_numpy, arrays))
    query = user_sums.item_gradients(Executor([block], torch.device("cpu")), lambda _: parts, cap)
    np.testing.assert_allclose(query.value, expected, atol=1e-10)
    assert query.l2 == cap


def replay(monkeypatch, ratings, neighbour, settings):
    """Give one run's releases to a neighbour's. Return both models, and each query's move over its bound."""
    log, moves = [], []
    release, select = Budget.release, Budget.select

    def record(self, query, *rest):
        log.append((query.value, release(self, query, *rest)))
        return log[-1][1]

    def record_selection(self, query, keys, *rest):
        log.append((pd.Series(query.value.numpy(), keys), select(self, query, keys, *rest)))
        return log[-1][1]

    def repeat(self, query, *rest):
        release(self, query, *rest)
        before, noisy = log.pop(0)
        moves.append(float((query.value - before).norm()) / query.l2)
        return noisy

    def repeat_selection(self, query, keys, *rest):
        select(self, query, keys, *rest)
        before, selected = log.pop(0)
        moves.append(
            np.linalg.norm(before.sub(pd.Series(query.value.numpy(), keys), fill_value=0)) / query.l2
        )
        return selected

    models = []
    for data, methods in (ratings, (record, record_selection)), (neighbour, (repeat, repeat_selection)):
        with monkeypatch.context() as patch:
            patch.setattr(Budget, "release", methods[0])
            patch.setattr(Budget, "select", methods[1])
            models.append(fit(data, **settings))
    assert not log
    return models, moves


NEW_USERS = {
    "rates everything, off the scale": (range(200), [-1e200, 1e200] * 100),
    "repeats one pair": ([3] * 50, [5] * 50),
    "has items of their own": (["0 a long and unique id", "z", 0], [1, 5, 1]),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("user", NEW_USERS)
@pytest.mark.parametrize("base", [SMALL, EMPTY], ids=["small", "empty"])
def test_a_user_reaches_the_model_only_through_bounded_releases(base, user, path, monkeypatch, tmp_path):
    items, values = NEW_USERS[user]
    neighbour = pd.concat([pd.DataFrame({"user": "0 first", "item": items, "rating": values}), base])
    models, moves = replay(monkeypatch, base, neighbour, PATHS[path])
    assert 0.99 < max(moves) <= 1 + 1e-9
    assert saved(models[0], tmp_path) == saved(models[1], tmp_path)
    assert base is EMPTY or path.startswith(models[0].method)


@pytest.mark.filterwarnings("ignore::npm_toolkit.notices.UnmeasuredColumnWarning")
@pytest.mark.parametrize(
    ("settings", "user"),
    [
        ({"standardize": True, "rating_range": None, "items": range(20)}, "rates everything, off the scale"),
        ({"standardize": True, "max_items_per_user": 6}, "has items of their own"),
        ({"rating_range": (0, 1e6), "items": range(20)}, "repeats one pair"),
    ],
)
def test_a_user_reaches_a_table_only_through_bounded_releases(settings, user, monkeypatch, tmp_path):
    items, values = NEW_USERS[user]
    neighbour = pd.concat([pd.DataFrame({"user": "0 first", "item": items, "rating": values}), SMALL])
    models, moves = replay(monkeypatch, SMALL, neighbour, settings | {"epsilon": 20})
    assert models[0].method == "covariance"
    assert 0.99 < max(moves) <= 1 + 1e-9
    assert saved(models[0], tmp_path) == saved(models[1], tmp_path)


@pytest.mark.parametrize("path", PATHS)
def test_row_order_id_type_and_block_size_change_nothing(path, monkeypatch):
    first = fit(SMALL, **PATHS[path])
    monkeypatch.setattr(user_blocks, "BLOCK_RATINGS", 500)
    with torch.device("meta"):  # A tensor made without the job's device would fail here.
        second = fit(SMALL[::-1].astype({"user": str, "item": str}), **PATHS[path])
    assert_close(first, second)


pairs = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=1)


@given(pairs, st.integers(1, 4))
def test_the_cap_depends_on_a_users_own_ratings(pairs, cap):
    def kept(pairs, user):
        ratings = capped(as_ratings((*zip(*pairs, strict=True), [3] * len(pairs))), cap)
        return list(ratings.item_ids.text[ratings.items[ratings.user_ids.text[ratings.users] == str(user)]])

    own = [pair for pair in pairs if pair[0] == pairs[0][0]]
    assert kept(pairs, own[0][0]) == kept(own[::-1], own[0][0])
    assert len(kept(own, own[0][0])) == min(cap, len(set(own)))


def test_selection_keeps_popular_items_and_advises_a_catalogue():
    model = fit(pd.concat([SMALL, pd.DataFrame({"user": [-1], "item": "canary", "rating": 5})]), epsilon=8)
    assert {"0", "1", "2"} <= set(model.item_ids) <= set(map(str, range(20)))
    assert "catalogue" in str(model.receipt)
    assert model.receipt.selection_delta == 5e-7


def test_a_matrixs_columns_are_its_catalogue():
    matrix = scipy.sparse.coo_array((SMALL["rating"], (SMALL["user"], SMALL["item"])), shape=(400, 25))
    model = fit(matrix)
    assert_close(model, fit(SMALL, items=range(25)))
    assert "columns are public" in str(model.receipt)
    assert model.receipt.protected_column is None
    same = replace(model.receipt, notes=(), protected_column="user")
    assert same == replace(fit(SMALL, items=range(25)).receipt, notes=())


def test_people_are_protected_wherever_their_column_stands():
    expected, swapped = fit(SMALL, **PATHS["biases"]), SMALL[["item", "user", "rating"]]
    named = fit(swapped.set_axis(["asin", "UserID", "overall"], axis=1), **PATHS["biases"])
    pinned = fit(swapped.set_axis(list("abc"), axis=1), columns=("b", "a", "c"), **PATHS["biases"])
    with pytest.raises(ValueError, match=r"columns=\('a', 'b', 'c'\)"):
        fit(SMALL.set_axis(list("abc"), axis=1), **PATHS["biases"])
    for model, column in (named, "UserID"), (pinned, "b"):
        assert_close(model, expected)
        assert model.receipt.protected_column == column


@pytest.mark.parametrize("items", [None, range(50)])
def test_no_ratings_give_a_usable_model_and_a_warning(items, tmp_path):
    with pytest.warns(MostlyNoiseWarning):
        fit(([], [], []), items=items).save(tmp_path / "model")
    model = nt.load_model(tmp_path / "model").fold_in((["me"], [1], [5]))
    assert model.predict_interval(["me", "you"], 2)["prediction"].between(1, 5).all()
    assert len(model.recommend("me", 3)) == (3 if items else 0)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_equal_ratings_on_any_scale(scale):
    equal = SMALL.assign(rating=4 * scale)
    model = fit(equal, rating_range=(scale, 5 * scale), epsilon=20, items=range(20)).fold_in(equal)
    np.testing.assert_allclose(model.predict(range(100), 3), 4 * scale, rtol=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rating_range": None}, "rating_range must be"),
        ({"rating_range": (5, 1)}, "rating_range must be"),
        ({"rating_range": (0, 1e100)}, "rating_range must lie within"),
        ({"rating_range": (0, 1e-200), "standardize": True}, "rating_range must lie within"),
        ({"epsilon": 0}, "epsilon"),
        ({"delta": 0}, "delta must be above 0"),
        ({"delta": 1}, "delta"),
        ({"rank": 21}, "rank must be from 0 to 20"),
        ({"items": []}, "items is empty"),
        ({"max_items_per_user": 0}, "max_items_per_user"),
        ({"device": "cuda:99"}, "not there"),
        ({"ratings": SMALL.assign(rating=np.nan)}, "finite"),
    ],
)
def test_bad_input_spends_nothing(settings, message):
    ledger = nt.Ledger(2, 1e-6)
    with pytest.raises(ValueError, match=message):
        fit(**{"ratings": SMALL, "items": range(20), "seed": None, "ledger": ledger} | settings)
    assert ledger.spent == 0


def test_a_ledger_is_charged_and_refuses_before_reading():
    ledger = nt.Ledger(1.1, 2e-6, selection_delta=5e-7)
    fit(SMALL, seed=None, ledger=ledger)
    assert 0.9 < ledger.spent < 1
    with pytest.raises(ValueError, match="cap"):
        fit(SMALL.assign(rating=np.nan), items=range(20), seed=None, ledger=ledger)


def scattered(ratings):
    """Return a Dask frame in which users, and repeats of a pair, lie in several partitions."""
    return dd.from_pandas(ratings.reset_index(drop=True), npartitions=3)


REPEATED = pd.concat([SMALL, SMALL[:300].assign(rating=1.0), SMALL[:300]])


@pytest.fixture
def pickling_scheduler():
    """Run Dask in this process, on a pickled copy of each graph, as a worker would get it."""

    def get(graph, keys, **_):
        return dask.get(pickle.loads(cloudpickle.dumps(dict(graph.__dask_graph__()))), keys)

    with dask.config.set(scheduler=get):
        yield


@pytest.mark.parametrize("path", ["power", "item-item, selecting"])
def test_dask_matches_one_machine(path, pickling_scheduler):
    assert_close(fit(scattered(REPEATED), **PATHS[path]), fit(REPEATED, **PATHS[path]))


@pytest.fixture
def client():
    """Two workers in this process, which need not import torch again."""
    from distributed import Client

    with Client(
        n_workers=2,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as client:
        yield client


def test_dask_survives_losing_a_worker(client, monkeypatch):
    expected, release, names = fit(REPEATED, **PATHS["biases"]), Budget.release, []
    lost = []

    def release_then_stop(self, query, share, name):
        names.append(name)
        if name == "item counts":
            worker = max(client.cluster.workers.values(), key=lambda worker: len(worker.data))
            lost.extend(worker.data)
            client.sync(worker.close)
        return release(self, query, share, name)

    monkeypatch.setattr(Budget, "release", release_then_stop)
    assert_close(fit(scattered(REPEATED), **PATHS["biases"]), expected)
    assert lost
    assert len(client.nthreads()) == 1
    assert names == [each.name for each in expected.receipt.releases]


@pytest.mark.parametrize("ratings", [EMPTY, SMALL[:2]])
def test_dask_takes_empty_partitions(ratings, pickling_scheduler):
    assert_close(fit(scattered(ratings)), fit(ratings))
