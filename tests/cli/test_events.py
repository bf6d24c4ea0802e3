from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt

PRIVATE = "--implicit --epsilon 8 --delta 1e-6 --items items.txt"


@pytest.fixture
def train(cli):
    """Each user picks six of the ten items that suit one of three tastes."""
    rng = np.random.default_rng(0)
    rows = [(f"{u:03}", f"{u % 3}{i}", 1 + i % 5) for u in range(150) for i in rng.permutation(10)[:6]]
    frame = pd.DataFrame(rows, columns=["user", "item", "rating"])
    frame[::6].to_csv("test.csv", index=False)
    frame = frame[frame.index % 6 > 0]
    frame.to_csv("ratings.csv", index=False)
    frame[["user", "item"]].to_csv("clicks.csv", index=False)
    Path("items.txt").write_text("\n".join(f"{i:02}" for i in range(30)))
    return frame


def test_from_clicks_to_lists_that_beat_the_popular_one(cli, train):
    fitted = cli("complete clicks.csv --implicit --model m.npz --rank 3 --seed 0 --test test.csv --json")
    scores = cli("evaluate m.npz test.csv --json").json()["top_n"]
    assert scores == fitted.json()["test"]["top_n"]
    assert scores["ndcg"] > 2 * scores["popular_ndcg"]
    assert "Recall@3" in cli("evaluate m.npz test.csv -n 3 --min-rating 4").out
    assert "users' events" in cli("inspect m.npz").out
    table = cli("predict m.npz test.csv").table()
    np.testing.assert_allclose(
        table["score"], nt.load_model("m.npz").predict(table["user"], table["item"]), rtol=1e-5
    )
    assert not table[["unknown_user", "unknown_item"]].any(axis=None)
    assert [row["similar"][0] for row in cli("similar m.npz --item 01 -n 3 --json").json()] == ["0"] * 3
    assert 'no item "1"' in cli("similar m.npz --item 1", fails=True).err


@pytest.mark.parametrize("flags", ["", "--implicit"])
def test_lists_and_exports_of_both_kinds_of_model(cli, train, flags):
    cli(f"complete ratings.csv --model m.npz --rank 2 --seed 0 {flags}")
    model = nt.load_model("m.npz")
    Path("stock.txt").write_text("10\n11\n12\n")
    assert set(
        cli("recommend m.npz --user 000 --among stock.txt --among 20,21 --exclude 11").table()["item"]
    ) == {"10", "12", "20", "21"}
    assert "does not exist" in cli("recommend m.npz --exclude sold.txt", fails=True).err
    assert "none of the items" in cli("recommend m.npz --among x", fails=True).err
    stranger = cli("recommend m.npz --user nobody -n 3")
    assert stranger.table()["item"].tolist() == model.popular_items(3).tolist()
    assert stranger.err.count("[curator only]") == 1
    scored = cli("evaluate m.npz test.csv").out
    assert "most popular" in scored
    assert ("RMSE" in scored) == (not flags)

    cli("export m.npz --out v.parquet")
    exported = pd.read_parquet("v.parquet")
    assert exported["item"].tolist() == model.item_ids.tolist()
    pd.testing.assert_frame_equal(cli("export m.npz").table(), exported, check_dtype=False)
    assert ".parquet" in cli("export m.npz --out v.xlsx", fails=True).err


def test_a_user_whose_items_all_lack_factors_is_marked(cli, train):
    cli("complete clicks.csv --implicit --model m.npz --rank 3")
    Path("h.csv").write_text(f"user,item\nodd,unheard of\nusual,{train['item'].iloc[0]}\n")
    lists = cli("recommend m.npz --history h.csv -n 2").table().set_index("user")
    assert lists["unknown_user"].to_dict() == {"odd": True, "usual": False}
    assert cli("predict m.npz h.csv --history h.csv").table()["unknown_user"].tolist() == [True, False]
    assert not cli("recommend m.npz --history h.csv --repeats").table()["unknown_user"].any()


def test_a_private_ranking_names_its_column_and_folds_users_in(cli, train):
    train[["user", "item"]].to_csv("bare.csv", index=False, header=False)
    assert "--columns 1,2" in cli(f"complete bare.csv --model m.npz {PRIVATE}", fails=True).err
    outcome = cli(f"complete bare.csv --model m.npz {PRIVATE} --json --columns 1,2")
    assert outcome.json()["receipt"]["protected_column"] == "column 1"
    table = cli("recommend m.npz --history ratings.csv --min-rating 2 -n 2").table()
    assert table.merge(train[train["rating"] >= 2], on=["user", "item"]).empty
    assert not table["unknown_user"].any()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("clicks.csv", "--implicit"),
        ("ratings.csv --min-rating 3", "needs --implicit"),
        ("clicks.csv --implicit --min-rating 3", "needs a column"),
        ("ratings.csv --implicit --min-rating 6", "no events"),
        ("ratings.csv --implicit --filled f.csv", "does not go with --implicit"),
    ],
)
def test_flags_that_do_not_suit_the_file_stop_the_fit(cli, train, flags, cause):
    assert cause in cli(f"complete {flags} --model m.npz", fails=True).err


def test_constant_ratings_get_one_warning(cli, train):
    train.assign(rating=1).to_csv("ones.csv", index=False)
    lines = cli("complete ones.csv --model m.npz --rank 1").err.splitlines()
    assert [line.startswith("[curator only]") for line in lines if "--implicit" in line] == [True]


@pytest.mark.parametrize(
    ("name", "times", "flags"),
    [
        ("h.csv", ["2023-01-02", "2024-04-03 10:00"], ""),
        ("h.csv", [1672617600, 1712138400], "--now 2024-04-04"),
        ("h.csv", ["02/01/2023", "03/04/2024"], "--time-format day-first"),
        ("h.csv", [44928, 45385.4], "--time-format days"),
        ("h.xlsx", pd.to_datetime(["2023-01-02 00:00", "2024-04-03 10:00"]), ""),
        ("h.parquet", pd.to_datetime(["2023-01-02", "2024-04-03"]), ""),
    ],
)
def test_repeats_follow_counts_and_times(cli, train, name, times, flags):
    cli("complete clicks.csv --implicit --model m.npz --rank 3 --seed 0")
    history = pd.DataFrame({"when": times, "user": "me", "item": ["old", "new"], "quantity": [9, 3]})
    getattr(history, "to_" + Path(name).suffix[1:].replace("xlsx", "excel"))(name, index=False)
    Path("next.csv").write_text("user,item\nme,new\n")
    given = f"--history {name} --repeats -n 1"
    assert cli(f"recommend m.npz {given}").table()["item"].tolist() == ["old"]
    given += " --time when"
    assert cli(f"recommend m.npz {given} {flags}").table()["item"].tolist() == ["new"]
    assert cli(f"evaluate m.npz next.csv {given} {flags} --json").json()["top_n"]["ndcg"] == 1
    if "--time-format" in flags:
        assert flags in cli(f"recommend m.npz {given}", fails=True).err


def test_flags_for_repeats_that_would_do_nothing_are_refused(cli, train):
    cli("complete clicks.csv --implicit --model m.npz --rank 3 --seed 0")
    assert "own history" in cli("evaluate m.npz test.csv --repeats").out
    assert "needs --repeats" in cli("recommend m.npz --history clicks.csv --time when", fails=True).err
    assert "needs --time" in cli("recommend m.npz --repeats --half-life 7", fails=True).err
    assert '"when"' in cli("recommend m.npz --history clicks.csv --repeats --time when", fails=True).err


def test_private_models_are_combined(cli, train):
    for week in 1, 2:
        cli(f"complete clicks.csv {PRIVATE} --seed {week} --model {week}.npz")
    assert cli("combine 1.npz 2.npz --same-people --model m.npz --json").json()["receipt"]["epsilon"] > 8
    assert len(cli("recommend m.npz --history clicks.csv --user 000 -n 3").table()) == 3
    assert "twice" in cli("combine m.npz 2.npz --same-people --model again.npz", fails=True).err
    assert "--model" in cli("combine 1.npz 2.npz --same-people -k 2 --out both", fails=True).err
    assert "--model" in cli("combine 1.npz 2.npz --same-people", fails=True).err
    assert "something else" in cli("combine 1.npz 2.npz --same-people --model 1.npz", fails=True).err


@pytest.mark.xdist_group("dask")
def test_a_scheduler_gives_the_one_machine_ranking(cli, train, dask_cluster):
    command = f"complete clicks.csv {PRIVATE} --seed 1 --rank 0"
    cli(f"{command} --model here.npz")
    cli(f"{command} --model there.npz --scheduler {dask_cluster.scheduler_address}")
    pd.testing.assert_frame_equal(cli("export here.npz").table(), cli("export there.npz").table())
