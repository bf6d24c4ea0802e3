from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from npm_toolkit.data.names import is_id_name, names_person, possible_ids
from npm_toolkit.reading.roles import event_roles, rating_roles, says_time

# The user, the item and the rating, and then columns that must not be taken for them.
NAMED = [
    "reviewerID asin overall unixReviewTime",
    "reviewer book_id rating",
    "user_id:token item_id:token rating:float timestamp:float",
    "User-ID ISBN Book-Rating Book-Title",
    "userId movieId user_rating movie_title user_age",
    "user_id item_id rating user_name item_count",
    "USERID ITEMID RATING",
    "customers products scores",
    "user_id business_id stars review_id",
    "user_id asin rating parent_asin verified_buyer",
]


@pytest.mark.parametrize("header", NAMED)
def test_names_settle_the_roles_in_any_order(header):
    names = header.split()
    for order in permutations(names):
        roles = rating_roles(order)
        assert roles.names == tuple(order[at] for at in roles.positions) == tuple(names[:3])


@pytest.mark.parametrize(
    ("header", "positions"),
    [
        ("a b c", (0, 1, 2)),
        ("a b c created_at", (0, 1, 2)),
        ("asin who overall", (1, 0, 2)),
        ("rating who what", (1, 2, 0)),
        ("user item watch_time", (0, 1, 2)),
        ("user_id rated_user_id rating", (0, 1, 2)),
    ],
)
def test_position_fills_only_what_names_leave_open(header, positions):
    assert rating_roles(header.split()).positions == positions


@pytest.mark.parametrize(
    "header",
    ["item quantity date", "item clicks", "day item rating", "movie_title movie_id", "user order_qty date"],
)
def test_a_count_an_item_or_a_time_fills_no_other_role(header):
    with pytest.raises(ValueError, match="columns="):
        event_roles(header.split())


@pytest.mark.parametrize("find", [rating_roles, event_roles])
def test_only_a_column_called_user_is_protected_unasked(find):
    assert find(["Movie", "USER_ID", "Stars"], private=True).names[0] == "USER_ID"
    for header in "a b c", "customer item rating", "applicant_id reviewer_id score":
        with pytest.raises(ValueError, match="columns="):
            find(header.split(), private=True)
    with pytest.raises(ValueError, match=r"columns=\('customer', 'movie'"):
        find(["movie", "customer", "rating"], private=True)


@pytest.mark.parametrize(
    "header",
    [
        "a b",
        "a b c d",
        "user user rating",
        "user item food_score service_score",
        "user_id user_name rating",
        "user_id reviewer_id rating",
        "user item timestamp",
        "user item review_id",
        "user rating timestamp",
        "verified_buyer author product_id rating",
    ],
)
def test_an_ambiguous_header_names_the_argument(header):
    with pytest.raises(ValueError, match="columns="):
        rating_roles(header.split())


@pytest.mark.parametrize(
    ("labels", "columns", "positions"),
    [
        (["user", "item", "rating"], ("item", "user", "rating"), (1, 0, 2)),
        (["a", "b", "c", "d"], [3, "a", np.int64(1)], (3, 0, 1)),
        (pd.Index([2, 1, 0]), np.arange(3), (2, 1, 0)),
        ([("a", 1), ("a", 2), ("b", 1)], [("b", 1), ("a", 1), 1], (2, 0, 1)),
    ],
)
def test_columns_pins_the_roles(labels, columns, positions):
    assert rating_roles(labels, columns, private=True).positions == positions


@pytest.mark.parametrize(
    "columns",
    [
        "abc",
        3,
        {"a", "b", "c"},
        ["a", "b"],
        ["a", "b", 0],
        ["a", "b", "x"],
        ["a", "b", "d"],
        [0, 1, 5],
        [[0], 1, 2],
    ],
)
def test_bad_columns_are_refused(columns):
    with pytest.raises(ValueError, match="columns="):
        rating_roles(list("abcdd"), columns)


def test_times_and_ids():
    assert all(map(says_time, ["Time", "unixReviewTime", "timestamp:float", "rated_at", "date_added"]))
    assert not any(map(says_time, ["playtime", "watch_time", "update", ""]))
    assert all(map(is_id_name, ["ID", "reviewId", "userid", "id_order"]))
    assert not any(map(is_id_name, ["paid", "valid", ""]))
    assert all(map(names_person, ["ID", "PatientID", "idcode", "subject", "study_participant_id"]))
    assert not any(map(names_person, ["school_id", "name", "patient_age", "index"]))


def test_any_noun_may_stand_before_id_but_a_word_that_ends_in_it_is_no_id():
    ids = "photoid subjectid videoid GEOID teamid famid examid arrivalid mgrid clipid schemaid"
    words = "paid valid acid humid grid covid lipid isvalid amountpaid uricacid hypothyroid opioid android"
    assert sorted(possible_ids([*ids.split(), *words.split()])) == sorted(ids.split())
