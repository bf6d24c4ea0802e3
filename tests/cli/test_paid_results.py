"""A run stops before its charge, or its result is somewhere that the message names."""

import errno
import logging
import os
import re
import stat
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt
from npm_toolkit.storage.folder import verify_folder

X = np.random.default_rng(0).random((500, 3))
BUDGET = "--epsilon 50 --delta 1e-6 --ledger l.db"
SVD = f"svd x.npy -k 1 --max-norm 2 {BUDGET} --out o"
COMPLETE = "complete r.csv --columns user,item,rating --rank 0"
PRIVATE_COMPLETE = f"{COMPLETE} --rating-range 1 5 --items i.txt {BUDGET}"


@pytest.fixture(autouse=True)
def ledger(cli, monkeypatch, tmp_path_factory):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    np.save("x.npy", X)
    Path("i.txt").write_text("i0\ni1\ni2\n")
    Path("r.csv").write_text("user,item,rating\n" + "".join(f"u{n // 2},i{n % 3},4\n" for n in range(200)))
    return nt.Ledger.create("l.db", 500, 1e-6)


def kept(message):
    return Path(re.search(r"is kept in (.+?)\. Take", str(message))[1])


def refuse(monkeypatch, method, when):
    """Make a method of Path fail for some arguments, as Windows does for a file that Excel holds."""
    allowed = getattr(Path, method)

    def guarded(path, *arguments, **options):
        if when(path, *arguments):
            raise PermissionError(errno.EACCES, "Access is denied")
        return allowed(path, *arguments, **options)

    monkeypatch.setattr(Path, method, guarded)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_an_input_whose_name_is_not_utf8_is_released(cli, monkeypatch):
    # pytest's workers cannot send a captured log that holds this name.
    monkeypatch.setattr(logging.getLogger("npm_toolkit.reading"), "propagate", False)
    np.save("donn\udce9es.npy", X)
    cli(SVD.replace("x.npy", "donn\udce9es.npy"))
    assert cli("inspect o --json").json()["receipt"]["arguments"][1] == r"donn\udce9es.npy"


def test_a_disk_that_refuses_to_sync_a_folder_still_takes_ledgers_and_releases(cli, monkeypatch):
    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", files_only)
    cli("ledger create new.db --epsilon 60 --delta 1e-6")
    cli(SVD.replace("l.db", "new.db"))
    assert set(verify_folder(Path("o"))[1].values()) == {"ok"}


def test_an_output_that_is_open_in_excel_stops_the_run_before_the_charge(cli, ledger, monkeypatch):
    cli(SVD)
    spent = ledger.spent
    refuse(monkeypatch, "open", lambda path, mode="r", *_: path.name == "components.csv" and "+" in mode)
    monkeypatch.setattr(sys, "platform", "win32")
    assert "open in another program" in cli(SVD, fails=True).err
    assert ledger.spent == spent


def test_a_release_whose_output_is_opened_during_the_run_is_kept(cli, monkeypatch):
    cli(SVD)
    earlier = verify_folder(Path("o"))
    refuse(monkeypatch, "replace", lambda source, _: source == Path("o/components.csv"))
    record, states = verify_folder(kept(cli(SVD, fails=True).err))
    assert states == earlier[1]
    assert record["sha256"] != earlier[0]["sha256"]
    assert verify_folder(Path("o")) == earlier


def test_a_release_whose_model_fails_is_kept_once(cli, monkeypatch):
    refuse(monkeypatch, "replace", lambda _, target: target.parts[-2:] == ("new", "model.npz"))
    message = cli(SVD, fails=True).err
    assert message.count("is kept in") == 1
    assert verify_folder(kept(message))[1]["model.npz"] == "ok"


def test_the_model_is_kept_when_no_table_can_be_written(cli, monkeypatch):
    refuse(monkeypatch, "replace", lambda _, target: target.suffix == ".csv")
    folder = kept(cli(SVD, fails=True).err)
    assert verify_folder(folder)[1] == {"model.npz": "ok"}
    assert list(Path.cwd().glob("o-kept-*")) == [folder]
    assert nt.load(folder / "model.npz").components.shape == (1, 3)


def test_a_model_file_that_cannot_be_replaced_is_kept(cli, monkeypatch):
    refuse(monkeypatch, "replace", lambda _, target: target.name == "m.npz")
    folder = kept(cli(f"{PRIVATE_COMPLETE} --model m.npz", fails=True).err)
    assert nt.load(folder / "model.npz").receipt.epsilon == 50
    assert "kept" not in cli(f"{COMPLETE} --model m.npz", fails=True).err.splitlines()[-1]


def test_a_result_saved_to_a_missing_folder_is_kept_in_the_temporary_one():
    result = nt.private_svd(X, 1, unit=nt.Row(2), epsilon=50, delta=1e-6)
    with pytest.raises(FileNotFoundError) as raised:
        result.save("missing/m.npz")
    assert kept(raised.value).parent == Path(tempfile.gettempdir())
    np.testing.assert_array_equal(nt.load(kept(raised.value) / "model.npz").components, result.components)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"{PRIVATE_COMPLETE} --model", "other.db"),
        (f"{PRIVATE_COMPLETE} --model m.npz --filled", "other.csv"),
        (f"{SVD} --plot", "other.png"),
    ],
)
def test_an_output_named_like_a_ledger_stops_the_run_before_the_charge(cli, ledger, line, name):
    other = nt.Ledger.create(name, 1, 1e-6)
    assert "belongs to a ledger" in cli(f"{line} {name}", fails=True).err
    assert ledger.spent == other.spent == 0


@pytest.mark.filterwarnings("ignore::npm_toolkit.notices.NotRatingsWarning")
def test_save_does_not_overwrite_a_ledger(ledger):
    with pytest.raises(FileExistsError, match="belongs to a ledger"):
        nt.complete(pd.read_csv("r.csv"), rank=0).save("l.db")
    assert ledger.spent == 0


@pytest.mark.parametrize("command", ["svd", "pca", "cluster"])
def test_the_model_is_kept_when_a_table_cannot_be_made(cli, monkeypatch, command):
    def fail(*_):
        raise RuntimeError("no table")

    module = {"svd": "decomposition_commands", "pca": "pca_folder", "cluster": "cluster_files"}[command]
    monkeypatch.setattr(f"npm_toolkit.cli.{module}.labelled", fail)
    folder = kept(cli(SVD.replace("svd", command).replace("-k 1", "-k 2"), fails=True).err)
    assert verify_folder(folder)[1] == {"model.npz": "ok"}
