"""From a file of ratings to a model that may be published, and one user's recommendations."""

import tempfile
from pathlib import Path

import pandas as pd

import npm_toolkit as nt

# Both are known without looking at anyone's ratings.
CATALOGUE = [f"film-{number:03}" for number in range(200)]
RATING_RANGE = (1, 5)

with tempfile.TemporaryDirectory() as folder:
    ratings_file, model_file = Path(folder, "ratings.csv"), Path(folder, "model.npz")
    users, items, stars = nt.datasets.ratings(10_000, len(CATALOGUE), 200_000, seed=0)
    pd.DataFrame({"user": users, "item": [CATALOGUE[item] for item in items], "rating": stars}).to_csv(
        ratings_file, index=False
    )

    # The curator fits the model and publishes its file, which holds no user.
    ratings = pd.read_csv(ratings_file, dtype={"user": str, "item": str})
    model = nt.private_complete(ratings, rating_range=RATING_RANGE, epsilon=2, delta=1e-6, items=CATALOGUE)
    model.save(model_file)
    print(model.receipt)

    # A user needs only that file and their own ratings. What follows is for them alone.
    own = pd.DataFrame({"user": "me", "item": CATALOGUE[:6], "rating": [5, 4, 1, 2, 5, 3]})
    mine = nt.load_model(model_file).fold_in(own)

best = mine.recommend("me", 5)
print(mine.predict_interval("me", best).set_index(best)[["prediction", "low", "high"]].round(2))
