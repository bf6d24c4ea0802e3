from decimal import Decimal
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from npm_toolkit.data.ratings.ids import encode
from npm_toolkit.reading.rating_input import as_ratings

TABLE = np.array([[1, np.nan, 0], [np.nan, 4, 5]])
USERS, ITEMS, VALUES = [0, 0, 1, 1], [0, 2, 1, 2], [1, 0, 4, 5]


def cells(source):
    ratings = as_ratings(source)
    pairs = zip(ratings.user_ids.text[ratings.users], ratings.item_ids.text[ratings.items], strict=True)
    return dict(zip(pairs, ratings.values, strict=True))


@pytest.mark.parametrize(
    "source",
    [
        (USERS, ITEMS, VALUES),
        (list(map(str, USERS)), np.array(ITEMS, dtype=float), np.array(VALUES, dtype=np.uint8)),
        tuple(map(torch.tensor, (USERS, ITEMS, VALUES))),
        (pd.Categorical(USERS, categories=[9, 1, 0]), pd.Series(ITEMS, dtype="Int64"), VALUES),
        pd.DataFrame({"a": USERS, "b": ITEMS, "c": VALUES}),
        pd.DataFrame({"Rating": VALUES, "who": USERS, "what": ITEMS}),
        pd.DataFrame({"time": 0, "movieId": ITEMS, "User ID": USERS, "rating": VALUES}),
        scipy.sparse.csr_array((VALUES, (USERS, ITEMS))),
        torch.sparse_coo_tensor([USERS, ITEMS], VALUES, check_invariants=True),
        TABLE,
        torch.tensor(TABLE),
        np.ma.masked_equal(np.nan_to_num(TABLE, nan=99).astype(int), 99),
    ],
)
def test_every_form_gives_the_same_cells(source):
    assert cells(source) == {("0", "0"): 1, ("0", "2"): 0, ("1", "1"): 4, ("1", "2"): 5}


def test_ids_are_matched_as_text():
    ids, positions = encode([7, "7", 7.0, "007", 7.5, "a\0b", "a\0c"], "items")
    assert list(ids.to_numpy()[positions]) == ["7", "7", "7", "007", "7.5", "a\0b", "a\0c"]
    assert list(encode(["a\0b", "a\0c"], "items")[1]) == [0, 1]


@pytest.mark.parametrize("given", [[10, 9, -(2**62)], [2**64 - 1, 3]])
def test_integer_ids_keep_every_digit(given):
    ids, positions = encode(given, "items")
    assert [int(value) for value in ids.to_numpy()[positions]] == given


def test_repeated_pairs_count_once_at_their_mean():
    source = ([1, "1", 1, 2], ["a", "a", "a", "a"], [1, 2, 6, 5])
    assert cells(source) == {("1", "a"): 3, ("2", "a"): 5}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (([1], [2], [np.nan]), "user '1' of item '2' is nan"),
        (np.array([[1, np.inf]]), "finite"),
        (([1], [2], [1j]), "complex"),
        (([1], [2], ["good"]), "not a number"),
        (([1, None], [2, 2], [3, 3]), "users has a missing id at position 1"),
        (([1, 2], [2], [3, 3]), "2 users, 1 items"),
        (([1], [2]), "tuple of 2"),
        (np.zeros((3, 0)), "at least one column"),
        (np.zeros(3), "shape"),
        (pd.DataFrame(np.ones((2, 5))), "Cannot tell"),
    ],
)
def test_bad_ratings_are_named(source, message):
    with pytest.raises(ValueError, match=message):
        as_ratings(source)


def test_an_array_of_triples_is_pointed_out():
    with pytest.warns(UserWarning, match="users by 3 items"):
        as_ratings(np.arange(60).reshape(20, 3))


def test_a_path_is_not_ratings():
    with pytest.raises(TypeError, match="not str"):
        as_ratings("ratings.csv")


def test_equal_ids_are_spelled_alike_whichever_comes_first():
    assert encode([Decimal("7.000"), 7, Decimal("2.50"), 2.5], "items")[0].text.tolist() == ["2.5", "7"]
    assert encode(pd.Series([(1.0,), (1,)]), "items")[0].text.tolist() == ["(1,)", "(1.0,)"]


def test_the_mean_of_repeats_does_not_depend_on_their_order():
    means = {as_ratings(([0] * 3, [0] * 3, values)).values[0] for values in permutations([1e18, -1e18, 15])}
    assert len(means) == 1


def test_ids_that_differ_after_a_nul_stay_apart():
    assert len(as_ratings((["u"] * 3, ["a\0b", "a", "a"], [1, 2, 3])).item_ids) == 2
