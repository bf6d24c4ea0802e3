import warnings
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from npm_toolkit.data.roles import rating_roles, says_id, says_time
from npm_toolkit.notices import GuessedColumnWarning

# The user, the item and the rating, and then columns that must not be taken for them.
NAMED = [
    "reviewerID asin overall",
    "reviewerID asin overall reviewerName unixReviewTime",
    "reviewer book_id rating",
    "user_id:token item_id:token rating:float timestamp:float",
    "User-ID ISBN Book-Rating Book-Title",
    "listener_user_id track_id product_user_score",
    "userId movieId user_rating movie_title user_age",
    "user_id item_id rating user_name item_count",
    "USERID ITEMID RATING",
    "userIDs movieIDs ratings",
    "customers products scores",
    "id_user id_movie rating_value",
    "user_id business_id stars review_id",
    "username anime_id my_score avg_score",
    "patient drug grade",
    "student course_code final_grade",
    "visitorid itemid star_rating rating_count",
    "listener artist_id score artist_name",
    "user_id asin rating parent_asin verified_buyer",
    "user_id song rating artist",
    "user product_id score product overall",
    "customer_no movie_title review_overall",
]


@pytest.mark.parametrize("header", NAMED)
def test_names_settle_the_roles_in_any_order(header):
    names = header.split()
    for order in permutations(names):
        roles = rating_roles(order)
        assert roles.names == tuple(order[at] for at in roles.positions) == tuple(names[:3])
        assert not roles.guessed


@pytest.mark.parametrize(
    ("header", "positions", "guessed"),
    [
        ("a b c", (0, 1, 2), True),
        ("a b c created_at", (0, 1, 2), True),
        ("asin who overall", (1, 0, 2), True),
        ("rating who what", (1, 2, 0), True),
        ("track who plays", (1, 0, 2), True),
        ("what listener plays", (1, 0, 2), False),
        ("id item rating", (0, 1, 2), True),
        ("user item item_count", (0, 1, 2), False),
        ("user item watch_time", (0, 1, 2), False),
        ("user movie_genre rating", (0, 1, 2), False),
        ("user genre tracks", (0, 1, 2), False),
        ("user_id rated_user_id rating", (0, 1, 2), False),
        ("patient visit_date value", (0, 1, 2), False),
        ("shop day customers", (0, 1, 2), True),
        ("business product rating", (0, 1, 2), True),
        ("judge student score", (0, 1, 2), True),
        ("user_id patient_id item rating", (0, 2, 3), True),
    ],
)
def test_position_fills_only_what_names_leave_open(header, positions, guessed):
    roles = rating_roles(header.split())
    assert (roles.positions, roles.guessed) == (positions, guessed)


@pytest.mark.parametrize(
    "header",
    [
        "a b",
        "a b c d",
        "user user rating",
        "user_id customer_id item rating",
        "user artist track rating",
        "user item food_score service_score",
        "user_id user_name rating",
        "user_id reviewer_id rating",
        "user_id user_age rating",
        "what active_user rating",
        "movie_genre who rating",
        "movie_title movie_id rating",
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
    roles = rating_roles(labels, columns)
    assert (roles.positions, roles.guessed) == (positions, False)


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


def test_only_a_guess_warns_and_it_names_the_protected_column():
    with pytest.warns(GuessedColumnWarning, match='"who" is protected.*columns=') as caught:
        rating_roles(["asin", "who", "overall"]).warn_if_guessed(stacklevel=1)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rating_roles(["what", "user", "how"]).warn_if_guessed(stacklevel=1)


def test_times_and_ids():
    assert all(map(says_time, ["Time", "unixReviewTime", "timestamp:float", "rated_at", "date_added"]))
    assert not any(map(says_time, ["playtime", "watch_time", "update", ""]))
    assert all(map(says_id, ["ID", "reviewId", "userid", "id_order"]))
    assert not any(map(says_id, ["paid", "valid", ""]))
