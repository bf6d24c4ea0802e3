from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt

PRIVATE = "--epsilon 8 --delta 1e-6 --rating-range 1 5"


@pytest.fixture
def split(cli):
    users, items, stars = nt.datasets.ratings(400, 30, 5000, seed=0)
    frame = pd.DataFrame(
        {"user": [f"{u:03}" for u in users], "item": [f"i{i}" for i in items], "rating": stars}
    )
    frame[:4000].to_csv("train.csv", index=False)
    frame[4000:].to_csv("test.csv", index=False)
    Path("items.txt").write_text("\n".join(f"i{i}" for i in range(30)))
    return frame[:4000], frame[4000:].reset_index(drop=True)


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors)))


def test_from_a_file_to_predictions_and_scores(cli, split):
    train, test = split
    fitted = cli("complete train.csv --model m.npz --rank 4 --test test.csv --json --plot t.png")
    assert "4,000 ratings" in fitted.err
    assert Path("t.png").exists()

    table = cli("predict m.npz test.csv").table()
    assert table[["user", "item"]].equals(test[["user", "item"]])
    np.testing.assert_allclose(
        table["prediction"], nt.load_model("m.npz").predict(test["user"], test["item"])
    )

    scored = cli("evaluate m.npz test.csv --history train.csv --json")
    scores = scored.json()
    means = test["user"].map(train.groupby("user")["rating"].mean()).fillna(train["rating"].mean())
    assert scores["rmse"] == pytest.approx(rmse(table["prediction"] - test["rating"]), rel=1e-4)
    assert scores["rmse"] == pytest.approx(fitted.json()["test"]["rmse"], rel=1e-4)
    assert scores["rmse"] < scores["baseline_rmse"] == pytest.approx(rmse(means - test["rating"]))
    assert "NOT PRIVATE" in scored.err
    alone = cli("evaluate m.npz test.csv --json").json()
    assert alone["baseline_rmse"] == pytest.approx(scores["baseline_rmse"])
    assert "Not private" in cli("inspect m.npz").out


def test_recommendations_leave_out_what_is_rated_and_flag_strangers(cli, split):
    train, _ = split
    cli("complete train.csv --model m.npz --rank 2")
    outcome = cli("recommend m.npz --user 007 --user 7 -n 3")
    table = outcome.table()
    assert table["user"].tolist() == ["007"] * 3 + ["7"] * 3
    assert table["unknown_user"].tolist() == [False] * 3 + [True] * 3
    assert not set(table["item"][:3]) & set(train["item"][train["user"] == "007"])
    assert table["prediction"][:3].is_monotonic_decreasing
    assert "NOT PUBLISHABLE" in outcome.err
    assert len(cli("recommend m.npz -n 1 --json").json()) == train["user"].nunique()


def test_a_private_model_holds_no_user_and_folds_them_in(cli, split):
    with Path("train.csv").open("a") as file:
        file.write("canary-user,canary-item,5\n")
    outcome = cli(f"complete train.csv --model m.npz {PRIVATE} --filled f.csv --plot t.svg")
    assert "Differentially private with ε = 8" in outcome.out
    assert "catalogue" in outcome.out
    assert "NOT PUBLISHABLE: f.csv" in outcome.err
    published = outcome.out + cli("inspect m.npz --json").out + Path("t.svg").read_text()
    assert "canary" not in published
    assert b"canary" not in Path("m.npz").read_bytes()

    alone = cli("predict m.npz test.csv")
    assert "--history" in alone.err
    assert alone.table()["unknown_user"].all()
    assert cli("predict m.npz test.csv --history train.csv").table()["unknown_user"].mean() < 0.05
    assert "--history" in cli("recommend m.npz", fails=True).err


@pytest.mark.parametrize(
    ("order", "header", "flags", "protected"),
    [
        ([1, 0, 2], ["item_id:token", "user_id:token", "rating:float"], "", "user_id:token"),
        ([1, 0, 2], ["asin", "who", "overall"], "--columns who,asin,overall", "who"),
        ([0, 1, 2], ["a", "b", "c"], "--columns 1,2,3", "column 1"),
        ([1, 0, 2], False, "--columns 2,1,3", "column 2"),
        ([1, 0, 2], ["user", "item", "rating"], "--columns item,user,rating", "item"),
    ],
)
def test_the_receipt_names_the_files_user_column(cli, split, order, header, flags, protected):
    split[0].iloc[:, order].to_csv("r.csv", index=False, header=header)
    outcome = cli(f"complete r.csv --model m.npz {PRIVATE} --rank 0 {flags}")
    model = nt.load_model("m.npz")
    assert model.receipt.protected_column == protected
    assert protected in outcome.out
    assert {"i0"} <= set(model.item_ids) <= set(split[0]["item"])


@pytest.mark.parametrize(
    ("header", "flag"),
    [(False, "--columns 1,2,3"), (["critic", "item", "rating"], "--columns critic,item,rating")],
)
def test_a_private_run_is_told_who_is_protected(cli, split, header, flag):
    split[0].to_csv("r.csv", index=False, header=header)
    assert flag in cli(f"complete r.csv --model m.npz {PRIVATE} --rank 0", fails=True).err


def test_a_plain_fit_protects_nobody_and_does_not_warn(cli):
    Path("r.csv").write_text("ann,Heat,1\nbo,Heat,4\nann,Up,2\n")
    assert "protected" not in cli("complete r.csv --model m.npz --rank 1").err


@pytest.mark.parametrize(
    ("content", "flags", "protected"),
    [
        ("Respondent,Heat,Up\nann,1,2\nbo,4,\n", "", "Respondent"),
        ("ann,1,2\nbo,4,\n", "--no-header --id-column 1", "column 1"),
        ("Heat,Up\n1,2\n4,\n", "", "row number"),
    ],
)
def test_the_receipt_names_what_tells_a_wide_files_rows_apart(cli, content, flags, protected):
    Path("w.csv").write_text(content)
    outcome = cli(f"complete w.csv --wide --model m.npz {PRIVATE} --rank 0 --json {flags}")
    assert outcome.json()["receipt"]["protected_column"] == protected
    assert "--columns" not in outcome.err


def test_a_seeded_run_says_that_it_is_not_private(cli, split):
    outcome = cli(f"complete train.csv --model m.npz {PRIVATE} --items items.txt --seed 1")
    assert "NOT PRIVATE" in outcome.out
    assert "not private" in outcome.err
    assert len(nt.load_model("m.npz").item_ids) == 30


@pytest.mark.xdist_group("dask")
def test_a_scheduler_gives_the_one_machine_model(cli, split, dask_cluster):
    command = f"complete train.csv {PRIVATE} --items items.txt --seed 1 --rank 0"
    cli(f"{command} --model here.npz")
    cli(f"{command} --model there.npz --scheduler {dask_cluster.scheduler_address}")
    here, there = (cli(f"predict {name}.npz test.csv").table()["prediction"] for name in ("here", "there"))
    np.testing.assert_allclose(here, there, atol=1e-6)


def test_filling_a_bare_table_keeps_its_shape_and_known_cells(cli):
    exact = np.outer(np.linspace(1.1, 3, 12), np.linspace(-2.1, 2.5, 8))
    holes = np.arange(exact.size).reshape(exact.shape) % 7 == 0
    np.savetxt("w.txt", np.where(holes, 99, exact))
    cli("complete w.txt --wide --missing 99 --model m.npz --filled f.csv --method altmin --rank 1 --seed 0")
    filled = np.loadtxt("f.csv", delimiter=",")
    np.testing.assert_array_equal(filled[~holes], exact[~holes])
    np.testing.assert_allclose(filled, exact, atol=1e-5)


def test_filling_a_long_table_merges_repeats_and_guards_formulas(cli, monkeypatch):
    monkeypatch.setattr("npm_toolkit.data.limits.BLOCK_CELLS", 1)
    Path("r.csv").write_text("user,item,rating\n007,=A1,1\n@b,user,4\n007,=A1,2\n@b,=A1,5\n")
    assert "1 ratings repeat" in cli("complete r.csv --model m.npz --filled f.csv").err
    header, first, second = Path("f.csv").read_text().splitlines()
    assert (header, first[:8], second) == ("user,'=A1,user", "007,1.5,", "'@b,5,4")
    Path("p.csv").write_text(cli("predict m.npz r.csv").out)
    assert not cli("predict m.npz p.csv").table()[["unknown_user", "unknown_item"]].any(axis=None)


def test_standardize_fills_holes_in_the_tables_units(cli):
    truth = np.outer(np.random.default_rng(0).normal(5, 1, 60), [1, 10, 1000, 0.1])
    table = pd.DataFrame(truth, columns=list("abcd"))
    table.mask(np.eye(60, 4, dtype=bool)).to_csv("t.csv", index=False)
    line = "complete t.csv --wide --model m.npz --filled f.csv --seed 0"
    assert "--standardize" in cli(line).err
    assert "Warning" not in cli(f"{line} --standardize").err
    np.testing.assert_allclose(pd.read_csv("f.csv"), truth, rtol=0.05)


def test_a_private_table_is_filled_with_no_range(cli):
    rng = np.random.default_rng(0)
    whole = (rng.normal(size=(1500, 1)) + 0.3 * rng.normal(size=(1500, 3)) + 5) * [1, 8, 5000]
    holes = rng.random(whole.shape) < 0.15
    pd.DataFrame(np.where(holes, np.nan, whole), columns=["score", "age", "pay"]).to_csv("t.csv", index=False)
    line = "complete t.csv --wide --model m.npz --filled f.csv --epsilon 5 --delta 1e-6 --seed 0"
    for hint in "--standardize", "--rating-range 0 50000":
        assert "covariance" in cli(f"{line} {hint} --plot p.png").out
        errors = (pd.read_csv("f.csv").to_numpy() - whole) / whole.std(0)
        assert np.sqrt(np.mean(errors[holes] ** 2)) < 0.5
        assert abs(errors[~holes]).max() < 1e-5
    assert "inside their 90% interval" in cli("evaluate m.npz t.csv --wide --history t.csv").out
    assert "covariance" not in cli(f"{line} --rating-range 0 50000 --no-standardize").out
