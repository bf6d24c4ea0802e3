import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt
from npm_toolkit.reporting.sections import described

X = nt.datasets.union_of_subspaces(300, 4, 2, 1, 0.05, seed=0)[0]
TABLE = pd.DataFrame(X, columns=list("abcd")).assign(name=[f"p{row}" for row in range(len(X))])
BUDGET = "--epsilon 50 --delta 1e-6"
SVD = f"svd x.csv -k 1 {BUDGET} --out o"
PRIVATE = [
    f"{SVD} --max-norm 1",
    f"pca x.csv --schema s.toml -k 2 {BUDGET} --out o",
    f"cluster x.csv -k 2 --max-norm 1 --subspace-dim 1 {BUDGET} --out o",
    f"complete r.csv --model m.npz --rank 1 --rating-range 1 5 --items i.txt {BUDGET}",
    f"complete r.csv --model m.npz --rank 1 --implicit --items i.txt {BUDGET}",
]


@pytest.fixture(autouse=True)
def files(cli):
    TABLE.set_index("name").to_csv("x.csv")
    Path("s.toml").write_text(
        "[bounds]\na = [-1, 1]\nc = [-1, 1]\n[categories]\nname = ['p1', 'p2', 'p3', 'p4']"
    )
    Path("i.txt").write_text("i0\ni1\ni2\n")
    Path("r.csv").write_text("user,item,rating\n" + "".join(f"u{n // 2},i{n % 3},4\n" for n in range(200)))


def test_a_rerun_replaces_the_whole_release_and_inspect_checks_it(cli):
    assert "Replaced" not in cli(f"{SVD} --max-change 0.1 --plot o/s.svg").err
    assert "Replaced the earlier release" in cli(f"{SVD} --max-norm 1 --seed 987654321").err
    assert sorted(path.name for path in Path("o").iterdir()) == [
        "components.csv",
        "model.npz",
        "receipt.json",
        "report.html",
        "singular_values.csv",
    ]
    receipt = cli("inspect o --json").json()["receipt"]
    assert receipt["version"] == nt.__version__
    assert receipt["arguments"][:4] == ["svd", "x.csv", "--rank", "1"]
    assert "987654321" not in " ".join(receipt["arguments"])
    assert "NOT PRIVATE" in cli("inspect o").out
    assert "NOT PRIVATE" in cli("inspect o/model.npz").out
    assert "does not apply to new rows" in cli("predict o/model.npz x.csv", fails=True).err
    Path("o/components.csv").write_text("changed")
    Path("o/model.npz").unlink()
    assert (
        "components.csv differs from its receipt; o/model.npz is missing" in cli("inspect o", fails=True).err
    )


def test_a_report_that_cannot_be_drawn_costs_nothing_else(cli, monkeypatch):
    cli(f"{SVD} --max-norm 1")
    monkeypatch.setattr("npm_toolkit.reporting.page.described", lambda result: 1 / 0)
    assert "has no report.html" in cli(f"{SVD} --max-norm 1").err
    files = cli("inspect o --json").json()["receipt"]["files"]
    assert files == ["components.csv", "singular_values.csv", "model.npz"]
    assert not Path("o/report.html").exists()
    monkeypatch.setattr("npm_toolkit.reporting.page.described", described)
    assert "Replaced the earlier release" in cli(f"{SVD} --max-norm 1").err
    assert "report.html" in cli("inspect o --json").json()["receipt"]["sha256"]


def test_a_receipt_names_no_folder(cli):
    cli(f"svd {Path('x.csv').resolve()} -k 1 {BUDGET} --out o --max-norm 1")
    assert json.loads(Path("o/receipt.json").read_text())["arguments"][1] == "x.csv"


def test_a_clash_is_refused_before_any_budget_is_spent(cli):
    ledger = nt.Ledger.create("l.db", 500, 1e-6)
    cli(f"{SVD} --max-change 0.1")
    assert (
        "would remove it"
        in cli(f"cluster o/left_vectors.csv -k 2 --max-norm 1 {BUDGET} --out o", fails=True).err
    )
    Path("o/receipt.json").unlink()
    assert "no receipt.json lists it" in cli(f"{SVD} --max-norm 1 --ledger l.db", fails=True).err
    assert "something else" in cli(f"{PRIVATE[3]} --ledger l.db --model l.db", fails=True).err
    assert ledger.spent == 0


@pytest.mark.parametrize("line", PRIVATE)
def test_every_private_command_is_charged(cli, line):
    ledger = nt.Ledger.create("l.db", 51, 1e-6)
    assert "--seed" in cli(f"{line} --ledger l.db --seed 1", fails=True).err
    assert "needs --ledger" in cli(f"{line} --note why", fails=True).err
    cli(f"{line} --ledger l.db --note because")
    assert ledger.spent == pytest.approx(50, rel=1e-3)
    assert "because" in cli("ledger show l.db").out
    refusal = cli(f"{line} --ledger l.db", fails=True).err
    assert "would pass" in refusal
    assert "Read " not in refusal


@pytest.mark.parametrize("line", ["cluster x.csv", "complete r.csv --model m.npz"])
def test_a_ledger_needs_a_private_run(cli, line):
    assert "Pass --epsilon too" in cli(f"{line} --ledger l.db", fails=True).err


@pytest.mark.parametrize("name", ["y.csv", "y.parquet"])
def test_a_saved_pca_transforms_its_declared_columns(cli, name):
    cli(PRIVATE[1])
    getattr(TABLE.iloc[:, ::-1].assign(id=TABLE["name"]), f"to_{name[2:]}")(name, index=False)
    outcome = cli(f"transform o/model.npz {name} --id-column id")
    assert "NOT PUBLISHABLE" in outcome.err
    assert outcome.table()["id"].tolist() == TABLE["name"].tolist()
    assert np.allclose(outcome.table().iloc[:, 1:], nt.load("o/model.npz").transform(TABLE))
    for command in "predict o/model.npz", "transform o":
        assert cli(f"{command} {name} --id-column id").out == outcome.out
    assert "is a folder with no model.npz" in cli(f"transform . {name}", fails=True).err


@pytest.mark.parametrize(
    ("line", "model"), [(PRIVATE[2], "o/model.npz"), ("cluster x.csv -k 2 --model m.npz", "m.npz")]
)
def test_a_saved_clustering_finds_its_columns_by_name(cli, line, model):
    labels = cli(line).table()["cluster"]
    TABLE.iloc[:, ::-1].to_csv("y.csv", index=False)
    TABLE[list("dcba")].to_parquet("y.parquet")
    np.save("y.npy", X)
    found = [cli(f"predict {model} y.{kind}").table()["cluster"] for kind in ("csv", "parquet", "npy")]
    assert found[0].tolist() == found[1].tolist() == found[2].tolist()
    assert (found[0] == labels).mean() > 0.9
    TABLE.rename(columns={"b": "z"}).to_csv("y.csv", index=False)
    assert "no single column 'b'" in cli(f"predict {model} y.csv", fails=True).err
