"""What a private command takes from flags, and what it refuses to work out from the cells."""

import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse

import npm_toolkit as nt

PRIVATE = "--epsilon 8 --delta 1e-6"
COMPLETE = f"--rating-range 1 5 --rank 0 {PRIVATE} --model m.npz"
X = np.random.default_rng(0).random((400, 3))


@pytest.mark.parametrize(
    ("flag", "settings"), [("--max-norm 2", {"max_norm": 2}), ("--bounds 0 1", {"bounds": (0, 1)})]
)
def test_pca_takes_an_array(cli, flag, settings):
    np.save("x.npy", X)
    cli(f"pca x.npy -k 1 {flag} {PRIVATE} --seed 0 --out o")
    expected = nt.PrivatePCA(1, epsilon=8, delta=1e-6, random_state=0, **settings).fit(X)
    np.testing.assert_allclose(nt.load("o/model.npz").components_, expected.components_, atol=1e-6)


def test_pca_writes_its_schema_and_reads_booleans_and_utf16(cli):
    pd.DataFrame({"a": X[:, 0], "smokes": X[:, 1] < 0.9}).to_csv("t.csv", index=False)
    cli("pca t.csv --schema s.toml")
    assert "# smokes = []" in Path("s.toml").read_text()
    Path("s.toml").write_text("[bounds]\na = [0, 1]\nSmokes = [0, 1]", encoding="utf-16")
    assert "needs -k" in cli("pca t.csv --schema s.toml", fails=True).err
    cli(f"pca t.csv --schema s.toml -k 1 {PRIVATE} --seed 0 --out o")
    assert nt.load("o/model.npz").mean_[1] == pytest.approx(0.9, abs=0.05)


def test_further_header_rows_are_named_as_the_cause(cli):
    Path("t.csv").write_text('Q1\nHow old are you?\n"{""ImportId"":""QID1""}"\n34\n')
    Path("s.toml").write_text("[bounds]\nQ1 = [0, 99]")
    assert "--header-rows" in cli(f"pca t.csv --schema s.toml -k 1 {PRIVATE} --out o", fails=True).err


def test_a_catalogue_that_matches_nothing_stops_unless_allowed(cli):
    Path("r.csv").write_text("user,item,rating\n" + "".join(f"u{at},Heat,3\n" for at in range(101)))
    Path("items.txt").write_text("Up\nJaws\n")
    assert "--allow-unusable" in cli(f"complete r.csv --items items.txt {COMPLETE}", fails=True).err
    cli(f"complete r.csv --items items.txt {COMPLETE} --allow-unusable")


@pytest.mark.parametrize("records", ["", "ann,3,\n"])
def test_an_empty_table_and_an_unrated_item_run(cli, records):
    Path("w.csv").write_text(f"user,Heat,Up\n{records}")
    cli(f"complete w.csv --wide {COMPLETE}")
    assert list(nt.load("m.npz").item_ids) == ["Heat", "Up"]


@pytest.mark.parametrize(
    ("header", "command"),
    [
        ("user,item,rating", f"complete t.csv --items items.txt {COMPLETE}"),
        ("user,item", f"complete t.csv --implicit --items items.txt {PRIVATE} --model m.npz"),
        ("a,b", f"svd t.csv -k 1 --max-norm 1 {PRIVATE} --out o"),
        ("a,b", f"pca t.csv -k 1 --schema s.toml {PRIVATE} --out o"),
    ],
)
def test_a_header_alone_runs(cli, header, command):
    Path("t.csv").write_text(header)
    Path("items.txt").write_text("Up\nJaws\n")
    Path("s.toml").write_text("[bounds]\na = [0, 1]\n[categories]\nb = [1, 2]")
    assert "ε" in cli(command).out


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16)])
def test_parquet_ids_have_one_spelling(cli, kind):
    ids = [uuid.UUID(int=2**127 + n) for n in range(3)]
    column = pa.array([each.bytes for each in ids], kind)
    pq.write_table(pa.table({"user": column, "item": column, "rating": [1, 2, 3]}), "r.parquet.gzip")
    Path("items.txt").write_text("\n".join(map(str, ids)))
    assert "outside the catalogue" not in cli(f"complete r.parquet.gzip --items items.txt {COMPLETE}").err
    pq.write_table(pa.table({"who": column, "a": [0.5, 2, 3], "b": [0, 1, 0]}), "x.parquet")
    cli(f"svd x.parquet -k 1 --max-norm 1 --person-column who {PRIVATE} --out o")


def test_a_missing_user_in_parquet_stops(cli):
    pq.write_table(pa.table({"user": [1.0, float("nan")], "item": ["a", "b"], "rating": [1, 2]}), "r.parquet")
    assert "row 2: the user is empty" in cli(f"complete r.parquet {COMPLETE}", fails=True).err


def test_repeated_people_in_a_workbook_stop(cli):
    pd.DataFrame({"a": [0.5, 0.1], "patient_id": [7, 7]}).to_excel("x.xlsx", index=False)
    assert "--person-column" in cli(f"svd x.xlsx -k 1 --max-norm 1 {PRIVATE} --out o", fails=True).err


def test_a_graph_may_be_a_matrix_market_file(cli):
    scipy.io.mmwrite("g.mtx", scipy.sparse.coo_array(np.triu(np.ones((6, 6)))))
    result = cli("svd g.mtx --nodes 6 -k 1 --epsilon 1e4 --delta 1e-6 --out o --json").json()
    assert result["singular_values"] == pytest.approx([5], abs=0.2)


def test_repeated_people_stop_a_run_though_their_column_is_data(cli):
    Path("x.csv").write_text("a,customer\n0.5,7\n0.1,7\n")
    line = f"svd x.csv -k 1 --max-norm 1 --id-column none {PRIVATE} --out o"
    assert "--person-column" in cli(line, fails=True).err


@pytest.mark.xdist_group("dask")
def test_one_null_leaves_a_partitions_other_levels_alone(cli, dask_cluster):
    pq.write_table(pa.table({"a": X[:, 0], "s": [*(X[1:, 1] < 0.9).tolist(), None]}), "t.parquet")
    Path("s.toml").write_text("[bounds]\na = [0, 1]\n[categories]\ns = [true, false]")
    address = dask_cluster.scheduler_address
    cli(f"pca t.parquet --schema s.toml -k 1 {PRIVATE} --seed 0 --out o --scheduler {address}")
    assert nt.load("o/model.npz").mean_[1] == pytest.approx(0.9, abs=0.05)
