"""PCA of a table of people, charged to a ledger, saved, and opened again by a reader."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA

import npm_toolkit as nt

# These come from the questionnaire, never from the answers. None leaves a side open.
BOUNDS = {"age": (0, 120), "income": (0, None), "steps": (0, None), "pulse": (0, 250)}

rng = np.random.default_rng(0)
survey = pd.DataFrame({"age": rng.uniform(18, 80, 20_000), "steps": rng.gamma(9, 900, 20_000)})
survey["income"] = rng.normal(20_000 + 700 * survey["age"], 5000)
survey["pulse"] = rng.normal(85 - survey["steps"] / 600, 7)
survey.loc[::10, "income"] = np.nan

with tempfile.TemporaryDirectory() as folder:
    # A real ledger is made once and kept, so that it counts every release about these people.
    ledger_file, release_file = Path(folder, "survey.ledger"), Path(folder, "pca.npz")
    nt.Ledger.create(ledger_file, epsilon=2, delta=1e-6)

    ledger = nt.Ledger.open(ledger_file, note="Spring report")
    pca = nt.PrivatePCA(
        2, epsilon=1, delta=1e-6, bounds=BOUNDS, standardize=True, missing="pairwise", ledger=ledger
    )
    pca.fit(survey).save(release_file)
    print(ledger.report())

    # A reader needs only the saved file, which may be published.
    published = nt.load(release_file)

print(published.loadings().round(2))
print("share of the variance, private:", published.explained_variance_ratio_.round(2))

# The baseline reads the raw answers, so it is for the curator only.
exact = PCA(2).fit(((survey - survey.mean()) / survey.std()).fillna(0))
print("share of the variance, not private:", exact.explained_variance_ratio_.round(2))
