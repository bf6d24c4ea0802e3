import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt
from npm_toolkit.diagnostics import ranking

USERS, ITEMS, STARS = nt.datasets.ratings(60, 30, 900, seed=0)
TEST = pd.DataFrame({"item": [*ITEMS[:200], 99, 3, 3], "user": [*USERS[:200], 0, 777, 777]})


@pytest.fixture(scope="module")
def model():
    return nt.complete((USERS[200:], ITEMS[200:], STARS[200:]), rank=2, seed=0)


@pytest.mark.parametrize("n", [1, 5, 40])
@pytest.mark.parametrize("prefix", ["", "popular_"])
def test_scores_follow_their_definitions(model, n, prefix):
    recalls, ndcgs, shown = [], [], set()
    for user, wanted in TEST.groupby("user")["item"].agg(set).items():
        seen = ITEMS[200:][USERS[200:] == user]
        listed = model.recommend("new", n, exclude=seen) if prefix else model.recommend(user, n)
        gains = [1 / np.log2(at + 2) for at, item in enumerate(listed) if item in wanted]
        recalls.append(len(gains) / len(wanted))
        ndcgs.append(sum(gains) / sum(1 / np.log2(at + 2) for at in range(min(n, len(wanted)))))
        shown |= set(listed)
    scores = ranking.top_n(model, TEST, n)
    found = [scores[prefix + name] for name in ("recall", "ndcg", "coverage")]
    assert found == pytest.approx([np.mean(recalls), np.mean(ndcgs), len(shown) / len(model.item_ids)])
    assert (scores["unknown_users"], scores["unknown_items"]) == (1, 1)


@pytest.mark.parametrize("events", [([], []), ([1, 2], [1])])
def test_uneven_or_empty_events_are_refused(model, events):
    with pytest.raises(ValueError, match="one of each"):
        ranking.top_n(model, events)
