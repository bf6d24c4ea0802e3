import multiprocessing
import os
import pickle
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt
from npm_toolkit.privacy import ledger_store
from npm_toolkit.privacy.accounting import Charge, Guarantee
from npm_toolkit.privacy.noise import Sampler
from npm_toolkit.storage.atomic import check_writable

X = np.random.default_rng(0).random((200, 3))
RATINGS = pd.DataFrame(
    {"user": np.arange(600) // 3, "item": np.arange(600) % 5, "rating": np.arange(600) % 4 + 1}
)
FIXTURES = Path(__file__).parent / "fixtures"
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a #1?%20 é.ledger"
    nt.Ledger.create(path, 2, 1e-6)
    return path


def charge(ledger, epsilon=1.0, delta=1e-6):
    guarantee = Guarantee(epsilon, delta, 0.0)
    ledger._charge(Charge(guarantee, guarantee.cost, nt.Row(1).key))


def svd(ledger, data=X, **options):
    return nt.private_svd(data, 1, unit=nt.Row(2), epsilon=1, delta=1e-6, ledger=ledger, **options)


def releases(ledger):
    return ledger.report().to_dict()["releases"]


def exit_codes(target, count=1):
    children = [multiprocessing.get_context("fork").Process(target=target) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(30)
    return sorted(child.exitcode for child in children)


def execute(path, statement):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(statement)


@forks
def test_exactly_three_of_six_processes_run(path):
    ledger, start = nt.Ledger.open(path), multiprocessing.get_context("fork").Barrier(6)

    def child():
        start.wait(30)
        try:
            charge(ledger)
        except ValueError as error:
            os._exit(7 if "cap" in str(error) else 1)

    assert exit_codes(child, 6) == [0, 0, 0, 7, 7, 7]
    assert len(releases(ledger)) == 3


@forks
@pytest.mark.parametrize("committed", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_a_kill_returns_no_budget_and_damages_nothing(path, committed, version):
    shutil.copy(FIXTURES / f"version-{version}.ledger", path)
    before = releases(nt.Ledger.open(path))
    size, commit = path.stat().st_size, ledger_store._commit

    def die(database):
        if committed:
            commit(database)
        else:
            # More than the cache holds, so that uncommitted pages reach the file.
            database.execute("PRAGMA cache_size = 1")
            database.execute("UPDATE charges SET note = zeroblob(200000)")
        os.kill(os.getpid(), signal.SIGKILL)

    def child():
        ledger_store._commit = die
        charge(nt.Ledger.open(path))

    assert exit_codes(child) == [-signal.SIGKILL]
    assert committed or path.stat().st_size > size
    charge(ledger := nt.Ledger.open(path), 0.1)
    assert releases(ledger)[: len(before)] == before
    assert len(releases(ledger)) == len(before) + committed + 1


def test_the_charge_is_in_the_file_before_noise_is_drawn(path, monkeypatch):
    def stop(*_, **__):
        assert nt.Ledger.open(path).spent == pytest.approx(1)
        raise InterruptedError

    monkeypatch.setattr(Sampler, "add", stop)
    with pytest.raises(InterruptedError):
        svd(nt.Ledger.open(path))


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "text": lambda path: path.write_text("a,b\n1,2\n" * 50),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-4096]),
    "cut by a byte": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "foreign": lambda path: (path.unlink(), execute(path, "CREATE TABLE t (a)")),
    "row lost": lambda path: execute(path, "DELETE FROM charges"),
    "cap changed": lambda path: execute(path, "UPDATE ledger SET epsilon = 20"),
    "reserve changed": lambda path: execute(path, "UPDATE ledger SET pure_epsilon = 1"),
    "cost changed": lambda path: execute(path, "UPDATE charges SET mu = 0"),
    "newer": lambda path: execute(path, "PRAGMA user_version = 3"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_an_error_and_is_left_alone(path, damage):
    charge(ledger := nt.Ledger.open(path), delta=1e-7)
    charge(ledger, 0.1)
    DAMAGE[damage](path)
    before = {each: each.read_bytes() for each in path.parent.iterdir()}
    for use in (lambda: nt.Ledger.open(path), lambda: charge(ledger), lambda: ledger.spent):
        with pytest.raises((ValueError, FileNotFoundError), match=r"no ledger|damaged|Upgrade"):
            use()
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before


def test_another_ledger_in_its_place_is_refused(path):
    saved = pickle.dumps(nt.Ledger.open(path))
    path.unlink()
    nt.Ledger.create(path, 2, 1e-6)
    with pytest.raises(ValueError, match="replaced"):
        charge(pickle.loads(saved))


@pytest.mark.parametrize("appears_late", [False, True])
def test_create_never_overwrites(path, monkeypatch, appears_late):
    before = path.read_bytes()
    if appears_late:
        monkeypatch.setattr(os.path, "lexists", lambda _: False)
    with pytest.raises(FileExistsError, match="never overwrites"):
        nt.Ledger.create(path, 9, 1e-6)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_pickle_charges_the_same_file_from_another_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    saved = pickle.dumps(nt.Ledger.open(path.name, note="fold"))
    monkeypatch.chdir(path.parent.parent)
    for _ in range(2):
        charge(pickle.loads(saved))
    assert [each["note"] for each in releases(nt.Ledger.open(path))] == ["fold", "fold"]


def test_rows_groups_and_users_share_a_ledger(tmp_path):
    ledger = nt.Ledger.create(tmp_path / "l", 5, 1e-5, selection_delta=1e-6)
    svd(ledger)
    svd(ledger, groups=np.arange(200) // 2)
    nt.private_complete(RATINGS, epsilon=1, delta=1e-6, rating_range=(1, 5), ledger=ledger)
    assert [(each["command"], each["unit"], each["grouped"]) for each in releases(ledger)] == [
        ("private_svd", "Row", False),
        ("private_svd", "Row", True),
        ("private_complete", "User", False),
    ]


def test_a_selection_that_has_no_delta_names_the_flags(path):
    with pytest.raises(ValueError, match=r"--items.*--selection-delta"):
        nt.private_recommender(RATINGS, epsilon=1, delta=1e-6, ledger=nt.Ledger.open(path))


@pytest.mark.parametrize("cap", [(2, 1e-6), (0.3, 0), (7.7777, 0), (3, 1e-5, 9e-6), (500, 1e-9)])
@pytest.mark.parametrize("part", [0.01, 1 / 3, 0.7])
def test_the_largest_epsilon_fits_and_little_more_does(cap, part):
    ledger = nt.Ledger(*cap)
    charge(ledger, part * cap[0], cap[1])
    most = ledger.report().largest_epsilon
    assert f"at most ε = {most:g}," in str(ledger.report())
    with pytest.raises(ValueError, match="cap"):
        charge(ledger, most * 1.002, cap[1])
    charge(ledger, float(f"{most:g}"), cap[1])


def test_a_new_ledger_offers_all_of_its_budget_and_a_full_one_none(path):
    ledger = nt.Ledger.open(path)
    assert ledger.report().largest_epsilon == 2
    charge(ledger, 2.0)
    assert ledger.report().largest_epsilon == 0
    assert "ε = 2 of 2," in str(ledger.report())


def test_a_file_of_version_1_opens_and_takes_a_charge(tmp_path):
    path = Path(shutil.copy(FIXTURES / "version-1.ledger", tmp_path))
    ledger = nt.Ledger.open(path)
    with pytest.raises(ValueError, match="cap"):
        charge(ledger, 2)
    assert path.read_bytes() == (FIXTURES / "version-1.ledger").read_bytes()
    charge(ledger, 0.25)
    with closing(sqlite3.connect(path)) as database:
        # A version that reads only format 1 now refuses the file.
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
    budget = {"epsilon": 2, "delta": 1e-6, "selection_delta": 2e-7, "pure_epsilon": 0}
    assert ledger.report().to_dict()["budget"] == budget
    assert [(each["note"], each["epsilon"]) for each in releases(ledger)] == [
        ("Für März", 1),
        ("", 0.5),
        ("", 0.25),
    ]


def test_a_file_of_version_2_opens_whole(tmp_path):
    ledger = nt.Ledger.open(shutil.copy(FIXTURES / "version-2.ledger", tmp_path))
    assert ledger.report().to_dict()["budget"]["pure_epsilon"] == 1
    assert [(each["pure_epsilon"], each["mu"], each["protected_column"]) for each in releases(ledger)] == [
        (0.5, 0, None),
        (0, pytest.approx(0.2367, abs=1e-4), "patient"),
    ]
    assert ledger.spent == pytest.approx(1.51, abs=0.01)


def test_a_ledger_on_a_windows_share_opens(path, monkeypatch):
    monkeypatch.setattr(Path, "as_uri", lambda _: PureWindowsPath(r"\\server\share\l.ledger").as_uri())
    charge(nt.Ledger.open(path))
    assert nt.Ledger.open(path).spent == pytest.approx(1)


def test_saving_onto_a_ledger_keeps_the_lock_of_a_thread_that_charges_it(path):
    write = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 0).execute('BEGIN IMMEDIATE')"
    with ThreadPoolExecutor(1) as pool, nt.Ledger.open(path)._store._transaction("IMMEDIATE"):
        saving = pool.submit(check_writable, path)
        wait([saving], timeout=0.2)
        other = subprocess.run([sys.executable, "-c", write, path], capture_output=True)
    assert b"database is locked" in other.stderr
    assert isinstance(saving.exception(), FileExistsError)


def test_the_report_gives_the_cap_as_the_guarantee_and_measures_use_in_epsilon_alone(path):
    ledger = nt.Ledger.open(path)
    charge(ledger)
    charge(ledger)
    text = ledger.report().to_markdown()
    totals = [float(line.split("|")[7]) for line in text.splitlines() if line.startswith(("| 1", "| 2"))]
    assert totals == pytest.approx([1, ledger.spent], abs=1e-3)
    assert "%" not in text
    assert "with the cap of ε = 2 and δ = 1e-06" in text
    assert "at most 7.39 (e to the power ε)" in text
    assert f"before any result was seen, the spent ε = {totals[1]:g} holds" in text
