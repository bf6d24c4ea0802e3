"""Earlier releases' pickles give the answers that they gave then, and new ones name public classes only."""

import copy
import doctest
import json
import pickle
import pickletools
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

import npm_toolkit as nt

# scikit-learn warns of every estimator that another version of it pickled.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

HERE = Path(__file__).parent
# Each folder was written by the release of that archive format.
EXPECTED = {
    f"{folder}/{name}": answer
    for folder in ("pickles-1", "pickles-2")
    for name, answer in json.loads((HERE / folder / "expected.json").read_text()).items()
}
POINTS = np.arange(18.0).reshape(3, 6) % 5 - 2
TABLE = pd.DataFrame({"a": [0.5, None], "b": [0, -0.5], "kind": ["y", "x"]})
PRIVATE = {"epsilon": 100, "delta": 1e-6}


def predictions(model):
    return model.fold_in((["new"] * 2, [1, 2], [5, 1])).predict(["new", 3], [0, 4])


def scores(model):
    return model.fold_in((["new"] * 2, [1, 2])).predict(["new", 3], [0, 4])


ANSWERS = {
    "svd": lambda result: result.components,
    "pca": lambda pca: pca.transform(POINTS),
    "table_pca": lambda pca: pca.transform(TABLE),
    "clustering": lambda model: model.predict(POINTS),
    "subspaces": lambda result: result.predict(POINTS),
    "landmarks": lambda result: result.predict(POINTS),
    "labels": lambda result: result.labels,
    "communities": lambda result: result.labels,
    "power": lambda result: result.eigenvalues,
    "forecast": lambda result: result.captured_variance,
    "model": predictions,
    "private_model": predictions,
    "ranking": scores,
    "private_ranking": scores,
}


def stored(name):
    return pickle.loads((HERE / f"{name}.pickle").read_bytes())


def repickled(value):
    """Return a copy by pickle, whose opcodes name nothing of ours but public names."""
    # Protocol 3 spells out the module and the name in each GLOBAL.
    named = [
        argument.split()
        for opcode, argument, _ in pickletools.genops(pickle.dumps(value, 3))
        if opcode.name == "GLOBAL" and argument.startswith("npm_toolkit")
    ]
    assert ["npm_toolkit", type(value).__name__] in named
    assert all(module == "npm_toolkit" and name in nt.__all__ for module, name in named), named
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("name", EXPECTED)
def test_it_answers_prints_and_pickles_again(name):
    first = stored(name)
    for result in first, repickled(first), copy.deepcopy(first):
        np.testing.assert_allclose(ANSWERS[Path(name).name](result), EXPECTED[name], rtol=1e-5, atol=1e-9)
        assert len(repr(result)) < 400
        for attribute in ("trace", "trace_", "receipt", "receipt_", "schema", "schema_"):
            assert getattr(result, attribute, None) == getattr(first, attribute, None)
        if receipt := getattr(result, "receipt", getattr(result, "receipt_", None)):
            assert "ε = 100" in str(receipt)
            assert repickled(receipt) == receipt


def test_a_pca_has_every_attribute():
    pca = stored("pickles-1/pca")
    assert (pca.log, pca.component_alignment_, pca.unmeasured_) == (None, None, [])
    lacking = {name for name in vars(clone(pca).fit(POINTS)) if not hasattr(pca, name)}
    assert lacking <= {"_limits", "_sources", "_analysis"}


def test_a_process_that_has_not_imported_the_package_opens_old_and_new(tmp_path):
    (tmp_path / "new").write_bytes(pickle.dumps(stored("pickles-2/model")))
    code = "import pickle, sys; print(*(pickle.load(open(path, 'rb')).rank for path in sys.argv[1:]))"
    paths = tmp_path / "new", HERE / "pickles-2/ranking.pickle"
    assert subprocess.check_output([sys.executable, "-c", code, *paths]).split() == [b"2", b"2"]


def test_tensors_stay_tensors():
    points = torch.tensor(nt.datasets.union_of_subspaces(60, 6, 2, 2, 0.05, seed=0)[0])
    svd = nt.private_svd(points, 2, unit=nt.Row(1), seed=0, **PRIVATE)
    pca = nt.PrivatePCA(4, max_norm=1, random_state=0, **PRIVATE).fit(points)
    clustering = nt.SubspaceClustering(2, pca, random_state=0).fit(points)
    assert torch.equal(repickled(svd).components, svd.components)
    assert torch.equal(repickled(clustering).labels_, clustering.labels_)
    assert torch.equal(repickled(clustering).projection.components_, pca.components_)


@pytest.mark.parametrize("name", ["model", "private_model", "ranking", "private_ranking"])
def test_users_stay_folded_in(name):
    model = stored(f"pickles-2/{name}").fold_in((["new"] * 2, [1, 2], [5, 1]))
    twin = repickled(model)
    np.testing.assert_array_equal(twin.predict("new", range(8)), model.predict("new", range(8)))
    np.testing.assert_array_equal(twin.recommend("new"), model.recommend("new"))


def test_an_estimator_keeps_its_arguments_as_they_were_given():
    bounds = {pd.Timestamp("2020-01-01"): (0, 1)}
    pca = nt.PrivatePCA(2, bounds=bounds, random_state=7, device="cpu", progress=True, **PRIVATE)
    for twin in repickled(pca), copy.deepcopy(pca), clone(pca):
        assert twin.get_params() == pca.get_params()
        assert not hasattr(twin, "components_")


def test_every_copy_of_an_estimator_charges_its_ledger(tmp_path):
    ledger = nt.Ledger.create(tmp_path / "ledger", 1000, 1e-6)
    pca = nt.PrivatePCA(2, max_norm=1, ledger=ledger, **PRIVATE).fit(POINTS)
    for twin in repickled(pca), copy.deepcopy(pca), clone(pca):
        before = ledger.spent
        twin.fit(POINTS)
        assert ledger.spent > before


class Subclass(nt.PrivatePCA):
    pass


def test_a_users_subclass_keeps_its_own_module():
    assert Subclass.__module__ == __name__
    assert type(copy.deepcopy(Subclass(2, **PRIVATE))) is Subclass


@pytest.mark.parametrize("name", [name for name in nt.__all__ if name[0].isupper()])
def test_the_examples_of_a_public_class_run(name):
    """pytest collects none from a class whose `__module__` is not the file that defines it."""
    names = vars(import_module(nt._HOMES[name]))
    for examples in doctest.DocTestFinder().find(getattr(nt, name), module=False, globs=names):
        assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed
