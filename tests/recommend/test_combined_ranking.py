from pathlib import Path

import numpy as np
import pytest

import npm_toolkit as nt
from npm_toolkit.storage.public_receipt import combined_receipt

pytestmark = pytest.mark.filterwarnings("ignore::npm_toolkit.notices.MostlyNoiseWarning")

OWN = np.arange(3000)[:, None] % 8 == np.arange(80) % 8
SEEN = np.random.default_rng(0).random(OWN.shape) < np.where(OWN, 0.35, 0.04)
EVENTS = np.nonzero(SEEN)


def release(seed, events=EVENTS, **options):
    return nt.private_recommender(
        events, **{"epsilon": 1, "delta": 1e-6, "items": range(80), "seed": seed} | options
    )


def in_own_group(model):
    lists = model.fold_in(EVENTS).recommend(range(1000), 5)
    return np.mean([OWN[user, items].sum() / 5 for user, items in enumerate(lists)])


@pytest.fixture(scope="module")
def weeks():
    return [release(seed) for seed in range(4)]


def test_releases_add_up_to_a_better_model_at_their_composed_cost(weeks, tmp_path):
    nt.combine([weeks[0].fold_in(EVENTS), *weeks[1:]], same_people=True).save(tmp_path / "m.npz")
    joined = nt.load_model(tmp_path / "m.npz")
    assert in_own_group(joined) > max(map(in_own_group, weeks))
    assert (
        joined.receipt.epsilon == combined_receipt([each.receipt for each in weeks], same_people=True).epsilon
    )
    with pytest.raises(ValueError, match="given twice"):
        nt.combine([joined, weeks[2]], same_people=True)
    nt.report(joined, tmp_path / "m.html")


@pytest.mark.parametrize("same_people", [True, False])
def test_pooled_counts_have_the_noise_that_they_state(same_people):
    items = range(2000)
    halves = [SEEN, SEEN] if same_people else [SEEN[:1000], SEEN[1000:]]
    parts = [
        release(at, np.nonzero(half), items=items, rank=0, epsilon=1 + at) for at, half in enumerate(halves)
    ]
    joined = nt.combine(parts, same_people=same_people)
    exact = np.pad((SEEN / np.sqrt(SEEN.sum(axis=1, keepdims=True).clip(1))).sum(axis=0), (0, 1920))
    counts = joined._fit.counts
    assert np.std((counts.values - exact[joined.item_ids]) / counts.noise) == pytest.approx(1, abs=0.06)
    assert (joined.receipt.epsilon == 2) != same_people
    assert set(joined.popular_items(80)) == set(range(80))


def test_the_catalogue_is_the_union():
    parts = release(0, items=range(60), epsilon=4), release(1, items=range(20, 80), epsilon=4)
    joined = nt.combine(parts, same_people=True)
    assert sorted(joined.item_ids) == list(range(80))
    assert all((joined.similar_items(item, 3) % 8 == item % 8).all() for item in (0, 30, 79))


def test_only_private_ranking_models_are_joined(weeks):
    with pytest.raises(ValueError, match="Model 2 is not private"):
        nt.combine(
            [weeks[0], nt.load(Path(__file__).parent / "fixtures" / "version-2-ranking.npz")],
            same_people=True,
        )
    for mixed in [weeks[0], nt.PrivateCovariance], [nt.PrivateCovariance, weeks[0]]:
        with pytest.raises(TypeError, match="ranking model"):
            nt.combine(mixed, same_people=True)
