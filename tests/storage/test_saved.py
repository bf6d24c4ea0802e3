"""Every result saves and loads, and a stored file of each kind keeps opening."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.decomposition import PCA

import npm_toolkit as nt

STORED = Path(__file__).parent / "version-2"
POINTS = nt.datasets.union_of_subspaces(60, 4, 2, 2, 0.05, seed=0)[0]
TABLE = pd.DataFrame(POINTS, columns=list("abcd")).assign(kind=["x", "y", None] * 20)
PRIVATE = {"epsilon": 20, "delta": 1e-6}


def pca():
    declared = {"bounds": {"a": (-1, 1), "c": (-1, 1)}, "categories": {"kind": ["y", "x"]}, "missing": "mean"}
    return nt.PrivatePCA(2, standardize=True, whiten=True, random_state=0, **declared, **PRIVATE).fit(TABLE)


def cluster(X=POINTS, **options):
    return nt.private_cluster(X, 2, **{"unit": nt.Row(1), "seed": 0} | PRIVATE | options)


# How to make each kind, and what it answers.
KINDS = {
    "svd": (
        lambda: nt.private_svd(torch.tensor(POINTS), 2, unit=nt.Entry(1), seed=0, **PRIVATE),
        lambda r: r.left_vectors,
    ),
    "pca": (pca, lambda r: r.transform(TABLE)),
    "clustering": (
        lambda: nt.SubspaceClustering(2, PCA(4).fit(POINTS), random_state=0).fit(POINTS),
        lambda r: r.predict(POINTS),
    ),
    "landmarks": (lambda: cluster(TABLE, projection=pca()), lambda r: r.predict(TABLE)),
    "subspaces": (lambda: cluster(subspace_dim=2), lambda r: r.predict(POINTS)),
    "labels": (lambda: cluster(unit=nt.Entry(0.1)), lambda r: r.affinity.sum(axis=1)),
    "communities": (lambda: cluster(np.kron(np.eye(2), np.ones((9, 9))), unit=nt.Edge()), lambda r: r.labels),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_result_answers_as_the_saved_one(kind, tmp_path):
    make, answer = KINDS[kind]
    result = make()
    result.save(tmp_path / "file")
    loaded = nt.load(tmp_path / "file")
    assert type(loaded) is type(result)
    np.testing.assert_array_equal(answer(loaded), answer(result))
    for name in ("receipt", "receipt_", "trace", "trace_"):
        assert getattr(loaded, name, None) == getattr(result, name, None)
    with pytest.raises(ValueError, match=f"of the kind '{kind}'"):
        nt.load_model(tmp_path / "file")


def described(release):
    return np.c_[release.describe(), release.covariance_]


ANSWERS = {kind: answer for kind, (_, answer) in KINDS.items()} | {
    "covariance": lambda r: r.regression("a").predict(TABLE),
    "pairwise": described,
    "combined": described,
    "rating": lambda r: r.fold_in((["me"] * 2, [0, 1], [5, 1])).predict(["me"] * 3, [2, 3, 4]),
    "ranking": lambda r: r.fold_in((["me"] * 3, [0, 1, 1])).predict(["me"] * 3, [2, 3, 4]),
}


@pytest.mark.parametrize(
    "path", sorted(STORED.parent.glob("version-*/*.npz")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_stored_file_opens(path):
    loaded = nt.load(path)
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    tolerance = 1e-9
    if (path.parent.name, path.stem) == ("version-3", "covariance"):
        # A regression is a new analysis, with today's ridge. It may move by one standard error of a slope.
        summary = loaded.regression("a").summary(sampling=False)
        tolerance = ((summary["high"] - summary["low"]) / 4 * loaded.describe()["std"]).min()
    np.testing.assert_allclose(ANSWERS[path.stem](loaded), expected, rtol=1e-6, atol=tolerance)


def test_a_loaded_pca_keeps_its_labels_and_settings_but_not_its_seed():
    loaded = nt.load(STORED / "pca.npz")
    assert list(loaded.loadings().index) == ["a", "c", "kind=y", "kind=x"]
    assert loaded.random_state is None
    assert clone(loaded).fit(TABLE).components_.shape == (2, 4)


def test_an_earlier_pca_has_every_attribute():
    loaded = nt.load(STORED / "pca.npz")
    assert {name for name in vars(pca()) if not name.startswith("_")} <= set(vars(loaded))
    assert (loaded.log, loaded.component_alignment_, loaded.unmeasured_) == (None, None, [])


@pytest.mark.parametrize(
    "bounds",
    [None, (np.array([-1, -1, -np.inf, -1]), np.inf), {"a": (-1, None), "b": None, "c": (-np.inf, 1)}],
)
def test_a_pca_with_logarithms_and_open_bounds_is_saved_as_plain_json(bounds, tmp_path):
    declared = {"bounds": bounds, "log": ["a"], "categories": {"kind": ["y", "x"]}, "missing": "mean"}
    fitted = nt.PrivatePCA(2, standardize=True, random_state=0, **declared, **PRIVATE).fit(TABLE)
    fitted.save(tmp_path / "file")
    loaded = nt.load(tmp_path / "file")
    np.testing.assert_array_equal(loaded.transform(TABLE), fitted.transform(TABLE))
    np.testing.assert_array_equal(loaded.inverse_transform(np.eye(2)), fitted.inverse_transform(np.eye(2)))
    np.testing.assert_array_equal(loaded.component_alignment_, fitted.component_alignment_)
    np.testing.assert_array_equal(clone(loaded).set_params(random_state=0).fit(TABLE).mean_, fitted.mean_)
    with np.load(tmp_path / "file") as stored:
        json.loads(stored["header"].tobytes(), parse_constant=pytest.fail)


def test_a_clone_keeps_a_fitted_projection():
    assert clone(KINDS["clustering"][0]()).fit(POINTS).n_clusters_ == 2


@pytest.mark.parametrize("change", [lambda a: a[:1], lambda a: a * np.nan, lambda a: a + 99])
def test_a_damaged_array_is_refused(change, tmp_path):
    arrays = dict(np.load(STORED / "landmarks.npz"))
    np.savez(tmp_path / "bad.npz", **arrays | {"landmark_labels": change(arrays["landmark_labels"])})
    with pytest.raises(ValueError, match="damaged"):
        nt.load(tmp_path / "bad.npz")
