"""Each example runs as it is written, gives no warning, and finds what it seeks.

Most have secure noise and no seed, as a reader's copy would, so each check leaves a wide margin.
"""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from npm_toolkit.diagnostics.clustering import accuracy
from npm_toolkit.diagnostics.svd import principal_angles

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.filterwarnings("error")


def check_click_recommender(run):
    assert run.private["recall"] > 2 * run.exact["popular_recall"]
    assert run.private["recall"] > 0.8 * run.exact["recall"]
    assert set(run.mine.recommend("me", 5) % 4) == {1}


def check_combined_clustering(run):
    assert accuracy(run.truth, run.result.predict(run.points)) > 0.9
    assert accuracy(run.truth, run.exact.labels_) > 0.9
    assert Path("landmarks.png").read_bytes().startswith(b"\x89PNG")


def check_dask_cluster(run):
    assert abs(run.result.components).argmax(axis=1).tolist() == [0, 1, 2]
    np.testing.assert_allclose(run.result.singular_values / len(run.rows) ** 0.5, [8, 5, 3], atol=0.3)


def check_graph_embedding(run):
    assert principal_angles(np.eye(3)[run.communities].T, run.embedding.components).cos > 0.9
    assert accuracy(run.communities, run.found.labels) > 0.95
    assert accuracy(run.communities, run.exact) > 0.95


def check_own_perturbation(run):
    np.testing.assert_allclose(run.result.eigenvalues, [10, 9, 8], atol=0.01)
    assert run.result.trace[-1].noise_norm < run.result.trace[0].noise_norm / 1000
    assert run.result.trace[-1].angles.tan < 0.01


def check_pca_pipeline(run):
    assert run.model[0] is run.private
    assert run.model.score(run.test, run.test_labels) > 0.9


def check_private_ratings(run):
    assert len(set(run.best) & set(run.CATALOGUE[6:])) == 5
    # The model's items rank as their mean ratings do, and the list takes those that are well liked.
    means = run.ratings.groupby("item")["rating"].mean()
    assert np.corrcoef(run.mine.predict("me", means.index), means)[0, 1] > 0.4
    assert means[run.best].mean() > means.mean()


def check_streaming_pca(run):
    np.testing.assert_allclose(run.result.eigenvalues, [25, 16, 9], rtol=0.15)
    assert principal_angles(run.axes[:3], run.result.components).sin < 0.15
    assert principal_angles(run.axes[:3], run.incremental.components_).sin < 0.05


def check_survey_release(run):
    loadings = run.published.loadings().loc[run.survey.columns]
    assert principal_angles(run.exact.components_, loadings.T).sin < 0.1
    shares = run.published.explained_variance_ratio_
    np.testing.assert_allclose(shares, run.exact.explained_variance_ratio_, atol=0.05)
    assert run.published.receipt_.epsilon == 1


def check_three_sites(run):
    assert run.joined.correlation().loc["age", "pressure"] == pytest.approx(run.exact, abs=0.05)
    np.testing.assert_allclose(run.joined.regression("pressure").coef_, [0.6, 0.3], atol=0.07)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_finds_what_it_seeks(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out
    globals()[f"check_{script.stem}"](SimpleNamespace(**names))
