import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt

X = nt.datasets.union_of_subspaces(2400, 6, 2, 2, seed=0)[0]
# As numbers, 07 and 7 would be one person.
PEOPLE = pd.Series([f"{'0' * (row % 2)}{row // 6}" for row in range(len(X))], name="member_id")
TABLE = pd.DataFrame(X, columns=list("abcdef")).assign(member_id=PEOPLE)
RUN = "-k 2 --max-norm 1 --epsilon 4 --delta 1e-6 --seed 3 --out out"
SETTINGS = {"unit": nt.Row(1), "epsilon": 4, "delta": 1e-6, "seed": 3, "groups": PEOPLE}


@pytest.fixture(autouse=True)
def files(cli):
    TABLE.to_csv("x.csv", index=False)
    Path("parts").mkdir()
    # These names sort one way as text and another way as numbers.
    TABLE[:1001].to_parquet("parts/10.parquet")
    TABLE[1001:].to_parquet("parts/9.parquet")


def assert_protects_people():
    expected = nt.private_svd(X, 2, **SETTINGS)
    np.testing.assert_allclose(pd.read_csv("out/components.csv", index_col=0), expected.components, atol=1e-6)
    np.testing.assert_allclose(pd.read_csv("out/singular_values.csv")["alignment"], expected.alignment, 1e-4)
    assert json.loads(Path("out/receipt.json").read_text())["protected_column"] == "member_id"


@pytest.mark.parametrize("name", ["x.csv", "parts"])
def test_repeated_ids_stop_a_run_until_people_are_protected(cli, name):
    assert "--person-column 'member_id'" in cli(f"svd {name} {RUN}", fails=True).err
    cli(f"svd {name} {RUN} --person-column none")
    assert json.loads(Path("out/receipt.json").read_text())["protected_column"] is None
    assert "repeat" not in cli(f"svd {name} {RUN} --person-column member_id").err
    assert_protects_people()


@pytest.mark.xdist_group("dask")
@pytest.mark.parametrize("name", ["parts", "x.csv"])
def test_rows_stay_with_their_people_on_a_scheduler(cli, name, dask_cluster):
    cli(f"svd {name} {RUN} --person-column member_id --scheduler {dask_cluster.scheduler_address}")
    assert_protects_people()


def test_clustering_labels_every_row(cli):
    labels = cli(f"cluster x.csv {RUN} --subspace-dim 2 --person-column member_id").table()
    assert list(labels["id"]) == list(PEOPLE)
    assert list(labels["cluster"]) == list(nt.private_cluster(X, 2, subspace_dim=2, **SETTINGS).predict(X))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            f"svd x.csv {RUN.replace('norm', 'change')} --person-column member_id",
            "does not go with --max-change",
        ),
        (
            f"cluster x.csv {RUN.replace('norm', 'change')} --person-column member_id",
            "does not go with --max-change",
        ),
        ("cluster x.csv --person-column member_id", "for a private run"),
        (f"svd x.csv {RUN} --person-column who", 'column "who"'),
        (f"svd parts {RUN} --person-column who", 'column "who"'),
    ],
)
def test_mistakes_are_named(cli, line, message):
    assert message in cli(line, fails=True).err


@pytest.mark.parametrize("command", ["svd", "cluster"])
@pytest.mark.parametrize(("name", "column"), [("p.csv", "record_id"), ("p.parquet", "patient")])
def test_a_column_of_numbers_that_names_people_stops_a_run_until_rows_are_meant(cli, command, name, column):
    table = TABLE[["a", "b", "c"]].assign(**{column: np.arange(len(X)) // 20})
    table.to_csv("p.csv", index=False)
    table.to_parquet("p.parquet")
    message = cli(f"{command} {name} {RUN}", fails=True).err
    assert f"--person-column '{column}'" in message
    assert "--person-column none" in message
    cli(f"{command} {name} {RUN} --person-column none")
    assert json.loads(Path("out/receipt.json").read_text())["protected_column"] is None
