import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt
from npm_toolkit.diagnostics.clustering import accuracy


def test_labels_come_with_the_files_ids(cli):
    points, truth = nt.datasets.union_of_subspaces(150, 20, 3, 3, seed=0)
    ids = [f"{row:03}" for row in range(150)]
    pd.DataFrame(points, pd.Index(ids, name="id")).to_csv("x.csv")
    outcome = cli("cluster x.csv --seed 0 --plot a.png")
    assert outcome.table()["id"].tolist() == ids
    assert accuracy(truth, outcome.table()["cluster"]) == 1
    assert "not private" in outcome.err
    assert Path("a.png").exists()


def test_entry_privacy_publishes_labels_and_a_release_that_clusters_again(cli):
    points, truth = nt.datasets.union_of_subspaces(150, 40, 3, 3, seed=0)
    np.save("x.npy", points)
    outcome = cli(
        "cluster x.npy -k 3 --components 12 --max-change 0.01 --epsilon 8 --delta 1e-6 --out o --seed 0"
    )
    assert "not a person" in outcome.err
    assert outcome.out == Path("o/labels.csv").read_text()
    assert accuracy(truth, outcome.table()["cluster"]) > 0.95
    assert accuracy(truth, cli("cluster o/release.csv -k 3 --seed 0").table()["cluster"]) > 0.95


def test_row_privacy_publishes_subspaces_and_keeps_labels_out_of_the_folder(cli):
    points, truth = nt.datasets.union_of_subspaces(3000, 10, 2, 2, seed=0)
    np.save("x.npy", points)
    outcome = cli(
        "cluster x.npy -k 2 --max-norm 1 --subspace-dim 2 --epsilon 8 --delta 1e-6 --out o --seed 0"
    )
    assert "NOT PUBLISHABLE" in outcome.err
    assert accuracy(truth, outcome.table()["cluster"]) > 0.95
    assert {path.name for path in Path("o").iterdir()} == {
        "subspaces.csv",
        "model.npz",
        "receipt.json",
        "report.html",
    }
    assert pd.read_csv("o/subspaces.csv")["cluster"].tolist() == [0, 0, 1, 1]
    assert json.loads(Path("o/receipt.json").read_text())["files"] == [
        "subspaces.csv",
        "model.npz",
        "report.html",
    ]


@pytest.fixture
def scheduler():
    """Tasks still travel by TCP, but to threads, which need not import torch and load the kernels again."""
    from distributed import LocalCluster

    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(
        n_workers=2, threads_per_worker=1, processes=False, protocol="tcp://", **local
    ) as cluster:
        yield cluster.scheduler_address


@pytest.mark.parametrize(
    ("unit", "released"),
    [("--max-norm 1", "landmarks"), ("--max-change 0.01 --components 6", "release")],
)
def test_a_scheduler_gives_the_one_machine_result(cli, unit, released, scheduler, monkeypatch):
    monkeypatch.setattr("npm_toolkit.cli.scheduler.CHUNK", 4000)
    np.save("x.npy", nt.datasets.union_of_subspaces(1000, 10, 2, 2, 0.05, seed=0)[0])
    command = f"cluster x.npy -k 2 {unit} --epsilon 8 --delta 1e-6 --seed 0"
    here = cli(f"{command} --out here")
    there = cli(f"{command} --out there --scheduler {scheduler}")
    assert there.out == here.out
    tables = (pd.read_csv(f"{folder}/{released}.csv") for folder in ("here", "there"))
    pd.testing.assert_frame_equal(*tables, rtol=0, atol=1e-6)


def test_landmarks_and_centres_are_published_with_a_picture(cli):
    points, truth = nt.datasets.union_of_subspaces(3000, 10, 2, 3, seed=0)
    pd.DataFrame(points, columns=list("abcdefghij")).to_csv("x.csv", index=False)
    outcome = cli("cluster x.csv -k 2 --max-norm 1 --epsilon 8 --delta 1e-6 --out o --seed 0 --plot g.png")
    assert "NOT PUBLISHABLE" in outcome.err
    assert accuracy(truth, outcome.table()["cluster"]) > 0.95
    assert list(pd.read_csv("o/landmarks.csv")) == ["cluster", *"abcdefghij"]
    assert pd.read_csv("o/centres.csv")["size"].tolist() == pytest.approx([1500, 1500], abs=100)
    assert Path("g.png").exists()


@pytest.mark.parametrize("name", ["x.csv", "x.parquet"])
def test_further_columns_are_published_with_their_noise(cli, name):
    points, truth = nt.datasets.union_of_subspaces(3000, 4, 2, 2, seed=0)
    table = pd.DataFrame(points, columns=list("abcd"))
    table.insert(0, "region", np.where(truth, "north", "<south>"))
    table["age"] = np.where(np.arange(3000) % 9, 30 + 30 * truth, np.nan)
    (table.to_csv if name == "x.csv" else table.to_parquet)(name, index=False)
    Path("p.toml").write_text('[bounds]\nage = [18, 90]\n[categories]\nregion = ["north", "<south>"]\n')
    outcome = cli(
        f"cluster {name} -k 2 --max-norm 1 --profile p.toml --epsilon 8 --delta 1e-6 --out o --seed 0"
    )
    assert "subspaces, of dimension 2, 2" in outcome.err
    assert list(pd.read_csv("o/centres.csv")) == ["cluster", "size", *"abcd"]
    ages = pd.read_csv("o/profiles.csv").query("column == 'age'")
    exact = table["age"].groupby(outcome.table()["cluster"]).mean().to_numpy()
    assert (abs(ages["mean"] - exact) < 4 * ages["noise"]).all()
    assert ages["noise"].max() < 1
    assert "region=&lt;south&gt;" in Path("o/report.html").read_text()


def test_one_persons_empty_cell_does_not_change_how_the_others_levels_are_read(cli):
    code = 2**53 + 1
    table = pd.DataFrame(nt.datasets.union_of_subspaces(1000, 4, 2, 2, seed=0)[0], columns=list("abcd"))
    table.assign(kind=pd.array([code] * 999 + [None], "Int64")).to_parquet("x.parquet")
    Path("p.toml").write_text(f"[categories]\nkind = [{code}]\n")
    cli("cluster x.parquet -k 2 --max-norm 1 --profile p.toml --epsilon 8 --delta 1e-6 --out o --seed 0")
    assert pd.read_csv("o/profiles.csv")["mean"].min() > 0.9


SCHEMA = """log = ["spend"]
[bounds]
age = [18, 90]
spend = [1, inf]
[categories]
home = ["own", "rent"]
"""


@pytest.fixture
def customers(cli):
    random = np.random.default_rng(0)
    truth = np.arange(4000) % 2
    table = pd.DataFrame({"name": [f"p{at}" for at in range(4000)], "age": random.normal(30 + 30 * truth, 3)})
    table["spend"] = random.lognormal(3 + 4 * truth, 0.4)
    table["home"] = np.where(truth, "own", "rent")
    table["visits"] = 1 + 3 * truth
    Path("s.toml").write_text(SCHEMA)
    return table, truth


@pytest.mark.parametrize(("name", "count"), [("x.csv", "auto"), ("x.parquet", "2")])
def test_a_table_of_people_needs_only_its_schema(cli, customers, name, count):
    table, truth = customers
    (table.to_csv if name == "x.csv" else table.to_parquet)(name, index=False)
    outcome = cli(
        f"cluster {name} --schema s.toml -k {count} --epsilon 2 --delta 1e-6 --out o --seed 0 --plot c.png"
    )
    labels = outcome.table()["cluster"]
    assert accuracy(truth, labels) > 0.99
    assert "NOT PUBLISHABLE" in outcome.err
    centres, noise = (pd.read_csv(f"o/{file}.csv") for file in ("centres", "centre_noise"))
    assert list(centres) == list(noise) == ["cluster", "size", "age", "spend", "home=own", "home=rent"]
    exact = table["age"].groupby(labels).agg(size="size", age="mean")
    assert (abs(centres[list(exact)] - exact) < 4 * noise[list(exact)]).all(axis=None)
    assert noise["age"].max() < 0.5
    assert Path("c.png").exists()
    table[::-1].iloc[:, ::-1].to_csv("new.csv", index=False)
    again = cli("predict o/model.npz new.csv --id-column name").table()
    assert again["id"].tolist() == table["name"][::-1].tolist()
    assert again["cluster"].tolist() == labels[::-1].tolist()


def test_a_scheduler_clusters_a_table_as_one_machine_does(cli, customers, scheduler):
    customers[0].to_parquet("x.parquet")
    command = "cluster x.parquet --schema s.toml -k 2 --epsilon 2 --delta 1e-6 --seed 0"
    assert cli(f"{command} --out here").out == cli(f"{command} --out there --scheduler {scheduler}").out
    pd.testing.assert_frame_equal(pd.read_csv("here/centres.csv"), pd.read_csv("there/centres.csv"))


def test_a_schema_takes_people_missing_values_and_a_profile(cli, customers):
    table, truth = customers
    table.loc[::10, "age"] = -99
    pd.concat([table, table]).to_csv("x.csv", index=False)
    Path("p.toml").write_text("[bounds]\nvisits = [0, 5]\n")
    command = (
        "cluster x.csv --schema s.toml -k 2 --person-column name --epsilon 2 --delta 1e-6 --out o --seed 0"
    )
    assert "--missing pairwise" in cli(f"{command} --missing -99", fails=True).err
    outcome = cli(f"{command} --missing -99 --missing pairwise --profile p.toml")
    assert accuracy(np.tile(truth, 2), outcome.table()["cluster"]) > 0.99
    centres = pd.read_csv("o/centres.csv")
    assert sorted(centres["age"]) == pytest.approx([30, 60], abs=1)
    assert centres["size"].sum() == pytest.approx(4000, abs=100)
    assert sorted(pd.read_csv("o/profiles.csv")["mean"]) == pytest.approx([1, 4], abs=0.2)


@pytest.mark.parametrize(("setting", "scaled"), [("", True), ("standardize = false", False)])
def test_a_schema_of_numbers_is_standardized_unless_it_says_otherwise(cli, customers, setting, scaled):
    table, truth = customers
    table.assign(wide=np.random.default_rng(1).normal(0, 1e4, 4000)).to_csv("x.csv", index=False)
    Path("s.toml").write_text(f'{setting}\ncolumns = ["age", "visits", "wide"]\n')
    outcome = cli("cluster x.csv --schema s.toml -k 2 --epsilon 4 --delta 1e-6 --out o --seed 0")
    assert accuracy(truth, outcome.table()["cluster"]) == pytest.approx(1 if scaled else 0.5, abs=0.05)
    assert cli("predict o/model.npz x.csv").out == outcome.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-k 2", "--schema, for a table of people"),
        ("-k 0 --schema s.toml", "a whole number from 1, or auto"),
        ("-k 2 --schema s.toml --max-norm 1", "--max-norm does not go with --schema"),
        ("-k 2 --schema s.toml --profile p.toml", "Keep it in one"),
        ("-k 2 --max-norm 1 --missing mean", "--missing needs --schema"),
    ],
)
def test_flags_that_do_not_fit_a_table_cost_nothing(cli, customers, flags, message):
    customers[0].to_csv("x.csv", index=False)
    Path("p.toml").write_text('columns = ["age"]\n')
    ledger = nt.Ledger.create("l.db", 5, 1e-6)
    assert (
        message
        in cli(f"cluster x.csv {flags} --epsilon 1 --delta 1e-6 --out o --ledger l.db", fails=True).err
    )
    assert ledger.spent == 0
