import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import npm_toolkit as nt
from npm_toolkit.recommend.half_step import unpack
from npm_toolkit.storage.archive import VERSION

USERS, ITEMS, STARS = RATINGS = nt.datasets.ratings(200, 60, 4000, seed=0)
PAIRS = [0, 1, "new", 2], [5, "new", 5, 7]
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def model():
    return nt.complete(RATINGS, rank=4, seed=0)


@pytest.fixture(scope="module")
def private():
    return nt.private_complete(
        RATINGS, rating_range=(1, 5), epsilon=20, delta=1e-6, items=range(60), rank=2, seed=0
    )


def test_unknown_ids_are_flagged_and_less_certain(model):
    table = model.predict_interval(*PAIRS)
    assert list(table["unknown_user"]) == [False, False, True, False]
    assert list(table["unknown_item"]) == [False, True, False, False]
    assert table["std"][[1, 2]].min() > table["std"][[0, 3]].max()
    assert abs(model.predict("new", "new")[0] - STARS.mean()) < 0.4
    np.testing.assert_array_equal(table["prediction"], model.predict(*PAIRS))


def test_error_bars_match_sampling_from_the_posterior(model):
    rng = np.random.default_rng(0)
    user, item = (
        rng.multivariate_normal(side.means[-1], unpack(torch.tensor(side.covariances[-1])).numpy(), 200_000)
        for side in (model._users.side, model._fit.items)
    )
    variance = (user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(axis=1)).var() + model._fit.noise
    expected = model._fit.scale.unit * variance**0.5
    assert model.predict_interval("new", "new")["std"][0] == pytest.approx(expected, rel=0.01)


def test_ids_come_out_as_they_went_in(model):
    assert model.predict("7", "3") == model.predict(7, 3)
    assert model.recommend("7", 3).dtype == np.int64
    named = nt.complete((["a", "a", "b"], ["007", "7", "7"], [1, 5, 4]))
    assert list(named.recommend("b")) == ["007"]
    assert isinstance(model.predict(torch.tensor([1]), torch.tensor([2])), torch.Tensor)


def test_recommend_ranks_what_the_user_has_not_rated(model):
    for user, best in zip([0, 150, "new"], model.recommend([0, 150, "new"], 100), strict=True):
        assert sorted(best) == sorted(set(ITEMS) - set(ITEMS[USERS.astype(object) == user]))
        if user in set(USERS):
            assert (np.diff(model.predict(user, best)) <= 1e-6).all()
        else:
            assert list(best) == list(model.popular_items(len(best)))
    assert list(model.recommend(150, 3)) == list(model.recommend([150], 100)[0][:3])


def test_nothing_in_gives_nothing_out(model):
    assert len(model.predict([], [])) == len(model.predict_interval([], [])) == len(model.recommend([])) == 0
    assert model.fold_in(([], [], [])).predict(3, 3) == model.predict(3, 3)


def test_fold_in_solves_a_user_from_their_own_ratings(model, device):
    own = USERS == 3
    folded = model.fold_in((["twin"] * own.sum(), ITEMS[own], STARS[own]), device=device)
    np.testing.assert_allclose(folded.predict("twin", range(60)), model.predict(3, range(60)), atol=1e-4)
    np.testing.assert_array_equal(folded.predict(USERS, ITEMS), model.predict(USERS, ITEMS))
    assert "twin" not in list(model.user_ids)


def test_fold_in_replaces_a_known_user(model):
    folded = model.fold_in(([3, 3, 3], [0, 1, "unlisted"], [1, 1, 1]))
    assert sorted(folded.user_ids) == sorted(model.user_ids)
    assert folded.mean_rating(3) == 1
    assert len(folded.recommend(3, 100)) == 58


def test_a_private_model_learns_a_users_bias_from_unlisted_items(private):
    folded = private.fold_in((["harsh"] * 9, [f"rare {i}" for i in range(9)], [1] * 9))
    assert folded.predict("harsh", 0) < private.predict("harsh", 0) - 1


def test_a_private_model_with_users_refuses_to_be_saved(private, tmp_path):
    assert len(private.user_ids) == 0
    with pytest.raises(ValueError, match="not private"):
        private.fold_in(RATINGS).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_mismatched_pairs_are_refused(model):
    with pytest.raises(ValueError, match="2 users and 3 items"):
        model.predict([1, 2], [1, 2, 3])


@pytest.mark.parametrize("kind", ["model", "private"])
def test_a_saved_model_is_the_same_model(kind, request, tmp_path):
    saved = request.getfixturevalue(kind)
    saved.save(tmp_path / "any.name")
    loaded = nt.load_model(tmp_path / "any.name")
    assert (loaded.summary(), loaded.trace, loaded.receipt) == (saved.summary(), saved.trace, saved.receipt)
    for first, second in (saved, loaded), (saved.fold_in(RATINGS), loaded.fold_in(RATINGS)):
        pd.testing.assert_frame_equal(first.predict_interval(*PAIRS), second.predict_interval(*PAIRS))
        np.testing.assert_array_equal(first.recommend(5), second.recommend(5))


@pytest.mark.parametrize(
    ("version", "name", "column"), [(1, "public", None), (1, "private", None), (2, "private", "reviewerID")]
)
def test_saved_files_still_predict_the_same(version, name, column):
    expected = json.loads((FIXTURES / f"version-{version}.json").read_text())[name]
    loaded = nt.load_model(FIXTURES / f"version-{version}-{name}.npz")
    assert (loaded.receipt and loaded.receipt.protected_column) == column
    loaded = loaded.fold_in((["me", "me"], ["001", "002"], [5, 2]))
    table = loaded.predict_interval(["me", "u1", "new"], ["003", "003", "new"])
    np.testing.assert_allclose(table[["prediction", "std"]], expected, atol=1e-4)
    assert (loaded.receipt is not None) == (name == "private")


def rewritten(path, header=None, **changes):
    arrays = dict(np.load(FIXTURES / "version-1-public.npz"))
    text = json.dumps(json.loads(arrays["header"].tobytes()) | (header or {}))
    np.savez(path, **arrays | changes | {"header": np.frombuffer(text.encode(), np.uint8)})
    return path


def test_a_newer_file_asks_for_an_upgrade(tmp_path):
    with pytest.raises(ValueError, match=rf"version {VERSION + 1}.*Upgrade"):
        nt.load_model(rewritten(tmp_path / "m.npz", {"version": VERSION + 1}))


@pytest.mark.parametrize(
    "changes",
    [
        {"header": {"format": "other"}},
        {"header": {"noise": -1}},
        {"item_means": np.zeros((2, 3))},
        {"prior_log_count_range": np.full(2, np.nan)},
        {"rated_offsets": np.array([0, 10**6])},
        {"user_means": np.array([{}], dtype=object)},
    ],
)
def test_an_inconsistent_file_is_refused(changes, tmp_path):
    with pytest.raises(ValueError, match="damaged or is not"):
        nt.load_model(rewritten(tmp_path / "m.npz", **changes))


def test_a_damaged_file_is_refused(tmp_path):
    good = (FIXTURES / "version-1-public.npz").read_bytes()
    for content in b"", b"user,item\n", good[:-200], good[:300] + b"?" + good[301:]:
        (tmp_path / "m").write_bytes(content)
        with pytest.raises(ValueError, match="damaged or is not"):
            nt.load_model(tmp_path / "m")
