import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt

RELEASE = "--epsilon 2 --delta 1e-6 --standardize"


@pytest.fixture
def table(cli):
    x, z, error = np.random.default_rng(0).normal(size=(3, 10_000))
    table = pd.DataFrame({"x": x, "z": 10 * z, "y": 2 * x + z + error})
    table[:5000].to_csv("a.csv", index=False)
    cli(f"pca a.csv -k auto {RELEASE} --seed 1 --out a")
    return table


def test_sites_are_joined_and_a_regression_follows(cli, table):
    nt.PrivateCovariance(epsilon=1, delta=1e-6, random_state=2).fit(table[5000:]).save("b.npz")
    assert "--different-people" in cli("combine a b.npz -k 2 --out both", fails=True).err
    joined = cli("combine a a/../b.npz --different-people -k 2 --varimax --out both --json").json()
    assert cli("inspect both --json").json()["receipt"]["arguments"][:3] == ["combine", "a", "b.npz"]
    assert joined["standardized"]
    assert joined["receipt"]["epsilon"] == 2
    np.testing.assert_allclose(pd.read_csv("both/correlations.csv", index_col=0), table.corr(), atol=0.05)
    intervals = pd.read_csv("both/loading_intervals.csv")
    assert intervals["loading"].between(intervals["low"], intervals["high"]).sum() == 6
    cli("inspect both")
    fit = cli("regress both --target y --json --out fit.csv").json()
    np.testing.assert_allclose([row["coef"] for row in fit["coefficients"]], [2, 0.1], rtol=0.1)
    assert list(pd.read_csv("fit.csv")) == ["column", "coef", "low", "high"]
    assert "\nz " not in cli("regress both --target y --predictor x").out
    assert "twice" in cli("combine both a --same-people -k 1 --out again", fails=True).err
    assert "PrivateCovariance" in cli("inspect b.npz").out
    for command in ("transform", "predict"):
        assert "combine" in cli(f"{command} b.npz a.csv", fails=True).err


def test_one_folder_gives_another_k_and_is_never_overwritten(cli, table):
    before = {file: file.read_bytes() for file in Path("a").iterdir()}
    assert not cli("combine a -k 3 --no-standardize --out three --json").json()["standardized"]
    assert cli("transform three/model.npz a.csv").table().shape == (5000, 4)
    assert "--standardize" in cli("combine a three --same-people -k 1 --out c", fails=True).err
    cli("combine a -k 2 --out a", fails=True)
    cli("combine a/model.npz -k 2 --out a", fails=True)
    cli("regress a --target y --out a/loadings.csv", fails=True)
    assert "no column 'w'" in cli("regress a --target w", fails=True).err
    assert before == {file: file.read_bytes() for file in Path("a").iterdir()}
    shutil.copy("three/model.npz", "a")
    assert "differs" in cli("regress a --target y", fails=True).err


def test_an_earlier_release_holds_no_covariance(cli):
    shutil.copy(Path(__file__).parents[1] / "storage" / "version-2" / "pca.npz", ".")
    assert "no covariance" in cli("regress pca.npz --target y", fails=True).err


def test_a_wide_table_gets_no_correlations_and_an_array_is_regressed_by_number(cli, table, monkeypatch):
    monkeypatch.setattr("npm_toolkit.cli.pca_folder._MOST_COLUMNS", 2)
    np.save("x.npy", table.to_numpy())
    assert "left to the library" in cli(f"pca x.npy -k 1 {RELEASE} --seed 1 --out a").err
    assert not Path("a/correlations.csv").exists()
    (row,) = cli("regress a --target 2 --predictor 0 --json").json()["coefficients"]
    assert row["coef"] == pytest.approx(2, rel=0.1)
