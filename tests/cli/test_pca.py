import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt

RNG, N = np.random.default_rng(0), 1500
HIDDEN = RNG.normal(size=N)
TABLE = pd.DataFrame(
    {
        "id": [f"canary{row // 3}" for row in range(N)],
        "age": (45 + 10 * HIDDEN).round(),
        "=pay $x^$": np.where(RNG.random(N) < 0.1, np.nan, (3e4 + 5e3 * HIDDEN).round()),
        "region": RNG.choice(["north", "NA", "elsewhere"], N),
        "grade": RNG.choice([1, 2, np.nan], N),
        "remark": "not, a number",
    }
)
SCHEMA = """standardize = true
missing = "mean"
[bounds]
age = [0, 100]
"=pay $x^$" = [0, 1e5]
[categories]
region = ["north", "NA"]
grade = [1, 2]
"""
COSTS = pd.DataFrame({"a": TABLE["age"], "cost": np.exp(6 + HIDDEN + RNG.normal(size=N) / 2).round()})
RELEASE = "-k 2 --epsilon 4 --delta 1e-6 --seed 1 --out out"
RUN = f"--schema s.toml {RELEASE}"
MARKED = TABLE.fillna(-99)
SAVERS = {
    "t.csv": lambda: TABLE.to_csv("t.csv", index=False),
    "t.txt --missing -99": lambda: MARKED.iloc[:, ::-1].to_csv("t.txt", sep=";", decimal=","),
    "t.parquet": lambda: TABLE.to_parquet("t.parquet"),
    "t.pq --missing -99": lambda: MARKED.to_parquet("t.pq"),
}


@pytest.fixture(autouse=True)
def files(cli):
    Path("s.toml").write_text(SCHEMA)
    SAVERS["t.csv"]()


def assert_matches_the_library(groups=None):
    model = nt.PrivatePCA(2, epsilon=4, delta=1e-6, random_state=1, **tomllib.loads(SCHEMA))
    model.fit(TABLE, groups=groups or False)
    np.testing.assert_allclose(pd.read_csv("out/loadings.csv", index_col=0), model.loadings(), atol=1e-6)
    np.testing.assert_allclose(pd.read_csv("out/columns.csv")["scale"], model.scale_, rtol=1e-6)


@pytest.mark.parametrize("source", SAVERS)
def test_every_form_gives_the_librarys_result(cli, source):
    SAVERS[source]()
    assert "Ids repeat in column 'id', up to 3 times" in cli(f"pca {source} {RUN}", fails=True).err
    cli(f"pca {source} {RUN} --person-column none")
    assert_matches_the_library()


@pytest.mark.xdist_group("dask")
@pytest.mark.parametrize("source", ["t.csv", "t.parquet"])
def test_so_does_a_scheduler(cli, source, dask_cluster):
    SAVERS[source]()
    cli(f"pca {source} {RUN} --person-column id --scheduler {dask_cluster.scheduler_address}")
    assert_matches_the_library("id")


def test_a_release_by_person_names_the_column_and_no_id(cli):
    outcome = cli(f"pca t.csv {RUN} --person-column id --json", draws=True)
    assert_matches_the_library("id")
    assert "repeat" not in outcome.err
    receipt = json.loads(Path("out/receipt.json").read_text())
    assert receipt["protected_column"] == "id"
    assert not any(b"canary" in Path("out", name).read_bytes() for name in receipt["files"])
    assert list(pd.read_csv("out/loadings.csv")["column"][:3]) == ["age", "'=pay $x^$", "region=north"]
    assert all(Path("out", name).stat().st_size for name in ("scree.png", "loadings.png"))


def test_a_share_and_flags_in_place_of_settings(cli):
    Path("s.toml").write_text('[columns.age]\nbounds = [0, 100]\n[columns."=pay $x^$"]\nbounds = [0, 1e5]')
    line = f"pca t.csv {RUN} -k 0.6 --standardize --json --person-column none"
    assert "--missing pairwise" in cli(line, fails=True).err
    assert len(cli(f"{line} --missing pairwise").json()["variances"]) == 1


@pytest.mark.parametrize(
    ("schema", "bounds"),
    [
        ('columns = ["a", "cost"]', None),
        ("[bounds]\na = []\ncost = []", None),
        ("[columns.a]\n[columns.cost]", None),
        ('columns = ["a", "cost"]\n[bounds]\ncost = [0, inf]', {"a": None, "cost": (0, None)}),
        ("[bounds]\na = [-inf, 50]\ncost = [-inf, inf]", {"a": (None, 50), "cost": None}),
        (None, None),
    ],
)
def test_bounds_may_be_left_out_or_open(cli, schema, bounds):
    COSTS.to_csv("c.csv", index=False)
    Path("s.toml").write_text(schema or "")
    cli(f"pca c.csv {'--schema s.toml' if schema else ''} {RELEASE} --standardize")
    expected = nt.PrivatePCA(2, epsilon=4, delta=1e-6, bounds=bounds, standardize=True, random_state=1)
    np.testing.assert_allclose(nt.load("out/model.npz").mean_, expected.fit(COSTS).mean_, rtol=1e-6)


def test_an_array_needs_no_bounds(cli):
    np.save("x.npy", np.c_[50 + 3 * HIDDEN, 20 + 4 * HIDDEN])
    cli(f"pca x.npy {RELEASE}")
    np.testing.assert_allclose(pd.read_csv("out/loadings.csv")["PC1"], [0.6, 0.8], atol=0.05)
    assert "A release needs" in cli("pca x.npy", fails=True).err
    assert "--log is for named columns" in cli(f"pca x.npy {RELEASE} --log 1", fails=True).err


@pytest.mark.parametrize("flags", ["--schema s.toml", "--log cost", "--log cost --bounds 0 inf"])
def test_a_logarithm_is_released_stored_and_applied(cli, flags):
    COSTS.to_csv("c.csv", index=False)
    Path("s.toml").write_text('columns = ["a", "cost"]\nlog = ["cost"]')
    cli(f"pca c.csv {flags} {RELEASE} --standardize")
    logged = COSTS.assign(cost=np.log1p(COSTS["cost"]))
    columns = pd.read_csv("out/columns.csv", index_col=0)
    assert list(columns["log"]) == [False, True]
    np.testing.assert_allclose(columns["mean"], logged.mean(), rtol=0.03)
    np.testing.assert_allclose(columns["scale"], logged.std(), rtol=0.15)
    expected = (logged - columns["mean"]) / columns["scale"] @ pd.read_csv("out/loadings.csv", index_col=0)
    np.testing.assert_allclose(cli("transform out/model.npz c.csv").table().iloc[:, 1:], expected, atol=1e-4)
    json.loads(Path("out/receipt.json").read_text(), parse_constant=pytest.fail)


def test_values_that_a_logarithm_clamps_are_counted(cli):
    COSTS.assign(cost=np.r_[-5, -1, COSTS["cost"][2:]]).to_csv("c.csv", index=False)
    Path("s.toml").write_text('columns = ["a", "cost"]\nlog = ["cost"]')
    assert '2 values of "cost" are clamped' in cli(f"pca c.csv {RUN}").err


def test_a_mistaken_log_costs_nothing(cli):
    COSTS.to_csv("c.csv", index=False)
    cli("ledger create l.db --epsilon 2 --delta 1e-6")
    line = "pca c.csv -k 1 --epsilon 1 --delta 1e-6 --out out --ledger l.db --log"
    assert "log names 'price'" in cli(f"{line} price", fails=True).err
    assert "--log does not go with --max-norm" in cli(f"{line} cost --max-norm 1", fails=True).err
    assert nt.Ledger.open("l.db").spent == 0


def test_own_alignments_and_unmeasured_columns_are_released(cli):
    COSTS.assign(never=0).to_csv("c.csv", index=False)
    outcome = cli(f"pca c.csv {RELEASE} --standardize")
    own = pd.read_csv("out/variances.csv")["component_alignment"]
    np.testing.assert_allclose(own, nt.load("out/model.npz").component_alignment_)
    assert "component_alignment" in outcome.out
    assert "Scale not found: 'never'." in outcome.out
    assert "\nWarning: The scale of these columns was not found" in outcome.err
    assert list(pd.read_csv("out/columns.csv").query("unmeasured")["column"]) == ["never"]
    assert json.loads(Path("out/receipt.json").read_text())["unmeasured"] == ["never"]


def test_warnings_advise_flags(cli):
    COSTS.to_csv("c.csv", index=False)
    assert "pass --standardize." in cli(f"pca c.csv {RELEASE}").err
    np.save("x.npy", np.outer(HIDDEN, np.ones(8)) + np.random.default_rng(1).normal(size=(N, 8)) / 4)
    assert "a whole number as -k" in cli(f"pca x.npy {RELEASE} -k 0.999 --epsilon 0.5").err


def test_a_row_of_totals_is_not_a_person(cli):
    Path("t.csv").write_text(Path("t.csv").read_text() + "Total,67500,4e7,,,\n")
    assert "looks like a summary" in cli(f"pca t.csv {RUN} --person-column id", fails=True).err


def test_the_template_has_names_and_nothing_from_the_data(cli):
    template = cli("pca t.csv").out
    assert template.count('# "=pay $x^$" = []') == template.count("# region = []") == 2
    assert not any(map(str.isdigit, template)) and "north" not in template
    Path("s.toml").write_text(template)
    assert "no column is declared" in cli(f"pca t.csv {RUN}", fails=True).err
    TABLE.to_csv("bare.csv", header=False)
    assert not cli("pca bare.csv", fails=True).out


@pytest.mark.parametrize(
    ("schema", "flags", "message"),
    [
        ("standardise = true\n[bounds]\nage = [0, 9]", "", '"standardise" is unknown'),
        ("[bounds]\nage = [0, 9]\nperson = 'id'", "", "above the first section"),
        ("[bounds]\nage = [0]", "", 'bounds of "age"'),
        ("[bounds]\nage = [0, nan]", "", 'bounds of "age"'),
        ("[bounds]\nage = [inf, inf]", "", 'bounds of "age"'),
        ("columns = 'age'", "", "columns is a list of names"),
        ("columns = []", "", "no column is declared"),
        ("columns = ['age']\nlog = true", "", "log is a list of names"),
        ("columns = ['age']\nlog = ['wage']", "", 'log names "wage"'),
        ("log = ['age']\n[bounds]\nage = [-inf, 0]", "", "needs a lower bound"),
        ("[bounds]\nage = []\nlog = ['age']", "", "above the first section"),
        ("[columns.age]\nlog = true", "", 'log = ["age"]'),
        ("[columns.age]\nbounds = [0, 9]\ncategories = [1]", "", "declared twice"),
        (SCHEMA, "--log region", 'log names "region"'),
        ("[bounds]\nage = [9, 0]", "", 'bounds of "age"'),
        ("[bounds]\nage = [low, high]", "", "line 2"),
        ("[bounds]\nage = [0, 9]\nAge = [0, 9]", "", 'no column "Age"'),
        ("[bounds]\nregion = [0, 9]", "", "under [categories]"),
        ("[categories]\nregion = 'north'", "", 'categories of "region"'),
        (SCHEMA, "--person-column age", "declared twice"),
        (SCHEMA, "--person-column=", "is empty"),
        (SCHEMA, "-k 1.5", "a share below 1"),
    ],
)
def test_mistakes_are_named(cli, schema, flags, message):
    Path("s.toml").write_text(schema)
    assert message in cli(f"pca t.csv {RUN} --person-column none {flags}", fails=True).err
