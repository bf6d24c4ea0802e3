import numpy as np
import pytest
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.diagnostics.clustering import accuracy
from npm_toolkit.notices import MostlyNoiseWarning


def texts(n_rows, n_words=800):
    """Return counts of 30 words a row, of which a third come from one of three topics of unlike sizes."""
    rng = np.random.default_rng(0)
    truth = rng.choice(3, n_rows, p=[0.65, 0.25, 0.1])
    frequencies = 1 / np.arange(5, n_words + 5)
    common = rng.choice(n_words, (n_rows, 20), p=frequencies / frequencies.sum())
    own = 100 + 40 * truth[:, None] + rng.integers(40, size=(n_rows, 10))
    places = np.arange(n_rows).repeat(30), np.hstack([common, own]).ravel()
    return sparse.csr_array((np.ones(30 * n_rows), places), (n_rows, n_words)), truth


def cluster(X, n_clusters=3, **options):
    defaults = {"unit": nt.Row(12), "epsilon": 1, "delta": 1e-6, "seed": 0}
    return nt.private_cluster(X, n_clusters, **defaults | options)


def kept_its_columns(result):
    return "topics" in {record.stage for record in result.trace}


def test_a_small_topic_is_found_beside_a_large_one(tmp_path, device):
    X, truth = texts(8000)
    result = cluster(X, device=device)
    labels = result.predict(X)
    assert kept_its_columns(result)
    assert accuracy(truth, labels) > 0.97
    np.testing.assert_allclose(result.sizes, np.bincount(labels), atol=200)
    assert (result.predict(result.landmarks) == result.landmark_labels).all()
    smallest = np.bincount(labels).argmin()
    assert np.isin(result.axes[:, smallest].argsort()[-10:], range(180, 220)).sum() >= 8
    assert sum(release.share for release in result.receipt.releases) == pytest.approx(1)
    result.save(tmp_path / "result.npz")
    np.testing.assert_array_equal(nt.load(tmp_path / "result.npz").predict(X.toarray()), labels)
    nt.report(result, tmp_path / "page.html")


@pytest.mark.parametrize("signed", [False, True])
def test_rows_that_fill_their_columns_are_compressed_however_they_are_stored(signed):
    points = nt.datasets.union_of_subspaces(2000, 200, 3, 2, seed=0)[0]
    assert not kept_its_columns(cluster(sparse.csr_array(points if signed else abs(points)), epsilon=8))


def test_a_caller_who_asks_for_a_compression_gets_one():
    result = cluster(texts(3000)[0], n_components=5, epsilon=8)
    assert result.axes.shape == (800, 5)


@pytest.mark.parametrize("n_rows", [0, 300])
def test_too_few_texts_are_announced(n_rows):
    with pytest.warns(MostlyNoiseWarning):
        assert np.isfinite(cluster(texts(n_rows)[0]).centres).all()
