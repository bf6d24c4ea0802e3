import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import npm_toolkit as nt

X = nt.datasets.spiked(3000, 6, n_spikes=2, seed=0)
ROWS = "-k 2 --max-norm 1 --epsilon 4 --delta 1e-6 --seed 3 --out out"
SAVERS = {
    "x.csv": lambda name: pd.DataFrame(X, columns=list("abcdef")).to_csv(name, index=False),
    "x.npy": lambda name: np.save(name, X),
    "x.npz": lambda name: scipy.sparse.save_npz(name, scipy.sparse.csr_array(X)),
    "x.parquet": lambda name: (
        pd.DataFrame(X, columns=list("abcdef")).assign(id=range(len(X))).to_parquet(name)
    ),
}


def assert_matches_the_library():
    expected = nt.private_svd(X, 2, unit=nt.Row(1), epsilon=4, delta=1e-6, seed=3)
    np.testing.assert_allclose(pd.read_csv("out/components.csv", index_col=0), expected.components, atol=1e-6)


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_librarys_result(cli, name):
    SAVERS[name](name)
    assert "NOT PRIVATE" in cli(f"svd {name} {ROWS}").out
    assert_matches_the_library()


@pytest.mark.xdist_group("dask")
@pytest.mark.parametrize("name", SAVERS)
def test_so_does_a_scheduler(cli, name, dask_cluster, monkeypatch):
    monkeypatch.setattr("npm_toolkit.cli.scheduler.CHUNK", 5000)
    SAVERS[name](name)
    cli(f"svd {name} {ROWS} --scheduler {dask_cluster.scheduler_address}")
    assert_matches_the_library()


def test_row_privacy_writes_no_row_id_and_no_count(cli):
    pd.DataFrame(X[:2777], columns=list("abcdef")).assign(name="canary").to_csv("x.csv", index=False)
    outcome = cli("svd x.csv -k 2 --max-norm 1 --epsilon 4 --delta 1e-6 --out out --plot out/s.svg")
    assert "2,777 rows" in outcome.err
    files = {path.name: path.read_text("latin-1") for path in Path("out").iterdir()}
    assert set(files) == {
        "components.csv",
        "singular_values.csv",
        "model.npz",
        "receipt.json",
        "report.html",
        "s.svg",
    }
    assert not any("canary" in text or "2,777" in text for text in [outcome.out, *files.values()])
    receipt = json.loads(files["receipt.json"])
    assert (receipt["epsilon"], receipt["seeded"], receipt["unit"]["kind"]) == (4, False, "Row")


def test_an_edge_list_is_embedded_on_the_callers_nodes(cli):
    Path("e.txt").write_text("".join(f"n{a} n{b}\n" for a in range(6) for b in range(6) if a != b))
    Path("nodes.txt").write_text("".join(f"n{a}\n" for a in range(8)))
    result = cli("svd e.txt --nodes nodes.txt -k 1 --epsilon 1e4 --delta 1e-6 --out out --json").json()
    assert result["singular_values"] == pytest.approx([5], abs=0.2)
    assert result["receipt"]["unit"]["kind"] == "Edge"
    assert list(pd.read_csv("out/components.csv", index_col=0)) == [f"n{a}" for a in range(8)]


@pytest.mark.parametrize(("flags", "kind"), [("", "Entry"), ("--spectral", "Spectral")])
def test_other_units_release_left_vectors(cli, flags, kind):
    np.save("x.npy", X[:50])
    result = cli(f"svd x.npy -k 2 --max-change 0.01 {flags} --epsilon 4 --delta 0 --out out --json").json()
    assert result["receipt"]["unit"]["kind"] == kind
    assert pd.read_csv("out/left_vectors.csv", index_col=0).shape == (50, 2)


@pytest.mark.parametrize("name", SAVERS)
def test_public_rows_give_the_librarys_result(cli, name):
    SAVERS[name](name)
    Path(name).rename(f"public-{name}")
    SAVERS[name](name)
    assert "3,000 public rows were used" in cli(f"svd {name} {ROWS} --public public-{name}").out
    expected = nt.private_svd(X, 2, unit=nt.Row(1), epsilon=4, delta=1e-6, seed=3, public=X.copy())
    np.testing.assert_allclose(pd.read_csv("out/components.csv", index_col=0), expected.components, atol=1e-6)


def test_public_rows_are_another_file_with_the_same_columns(cli):
    SAVERS["x.csv"]("x.csv")
    pd.DataFrame(X[:50], columns=list("abcdfe")).to_csv("public.csv", index=False)
    assert "in the same order" in cli(f"svd x.csv {ROWS} --public public.csv", fails=True).err
    assert "is to be protected" in cli(f"svd x.csv {ROWS} --public ./x.csv", fails=True).err


@pytest.mark.parametrize("columns", ["abcdef", "abcdefg"])
def test_public_rows_may_have_the_column_of_people(cli, columns):
    table = pd.DataFrame(X[:90], columns=list("abcdef")).assign(g=np.arange(90) // 2)
    table[50:].to_csv("x.csv", index=False)
    table[:50][list(columns)].to_csv("public.csv", index=False)
    assert "50 public rows" in cli(f"svd x.csv {ROWS} --person-column g --public public.csv").out


@pytest.mark.parametrize("declared", ["", "--schema schema.toml"])
def test_a_pca_and_its_report_say_that_public_rows_were_used(cli, declared):
    SAVERS["x.csv"]("x.csv")
    pd.DataFrame(X[:50], columns=list("abcdef")).to_csv("public.csv", index=False)
    Path("schema.toml").write_text("[bounds]\na = [-1, 1]\nb = [-1, 1]\nc = [-1, 1]\n")
    cli(f"pca x.csv -k 2 --epsilon 4 --delta 1e-6 --seed 0 --out out --public public.csv {declared}")
    assert "50 public rows were used" in Path("out/report.html").read_text()
