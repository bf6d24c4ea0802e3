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


def test_a_trial_is_described_as_a_whole_and_by_arm(cli):
    rng = np.random.default_rng(0)
    arm = rng.integers(2, size=4000)
    trial = pd.DataFrame(
        {"pain": 5 - arm + rng.normal(size=4000), "wave": 1, "mean": np.take(["a", "b"], arm)}
    )
    trial.loc[::4, "pain"] = np.nan
    trial.to_csv("t.csv", index=False)
    Path("s.toml").write_text('missing = "drop"\ncolumns = ["pain", "wave"]\n[categories]\nmean = ["a", "b"]')
    line = "pca t.csv --schema s.toml -k 1 --epsilon 1000 --delta 1e-6 --standardize --seed 1 --out t --json"
    assert cli(line).json()["description"][0]["missing"] == 0
    assert "Pass one of them" in cli(f"{line} --missing drop --missing mean", fails=True).err
    assert "Infinity" not in cli(f"{line} --missing pairwise").out
    release = nt.load("t/model.npz").release_

    pain = cli("describe t --json --out d.csv").json()["columns"][0]
    exact = {"column": "pain", "missing": 0.25, "mean": trial["pain"].mean(), "std": trial["pain"].std()}
    assert {name: pain[name] for name in exact} == pytest.approx(exact, abs=0.02)
    assert Path("d.csv").read_text() == Path("t/description.csv").read_text()
    own = cli("describe t --no-sampling --json").json()["columns"][0]
    assert pain["low"] < own["low"] < own["high"] < pain["high"]
    by_arm = pd.DataFrame(cli("describe t --by mean --json").json()["columns"]).query("column == 'pain'")
    np.testing.assert_allclose(by_arm["mean"], trial.groupby("mean")["pain"].mean(), atol=0.02)
    np.testing.assert_allclose(
        pd.read_csv("t/description_by_level.csv")["mean"], release.describe("mean")["mean"]
    )
    assert "Means by mean" in Path("t/report.html").read_text(encoding="utf-8")
    assert "two or more levels" in cli("describe t --by pain", fails=True).err

    assert "include sampling error" in cli("describe t").out
    printed = cli("regress t --target pain --no-sampling").out
    assert "leave out sampling error" in printed
    assert "Left out, as constant or not measured: 'wave'." in printed
    fit = cli("regress t --target mean --json").json()
    slope, intercept = np.polyfit(trial["pain"].dropna(), arm[trial["pain"].notna()], 1)
    assert fit["coefficients"][2]["coef"] == pytest.approx(slope, rel=0.05)
    assert fit["intercept"][1] == pytest.approx(intercept, rel=0.05)
    assert fit["coefficients"][3] == {"class": "b", "column": "wave", "coef": 0, "low": None, "high": None}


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
