import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import npm_toolkit as nt
from npm_toolkit.storage.folder import check_folder, verify_folder, write_folder


def release(folder, tag, names, **more):
    writers = {name: lambda path: path.write_text(tag) for name in names}
    return write_folder(folder, writers | more, {"statement": tag})


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def whole(folder):
    """Return the tag of the one release that the folder holds."""
    record, states = verify_folder(folder)
    assert states == dict.fromkeys(record["files"], "ok") | {"notes": "not listed"}
    assert (folder / "notes").read_text() == "mine"
    assert {(folder / name).read_text() for name in record["files"]} == {record["statement"]}
    return record["statement"]


@pytest.fixture
def out(tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / "notes").write_text("mine")
    assert not release(folder, "old", "ab")
    return folder


def before_each_move(monkeypatch, action):
    move = Path.replace
    monkeypatch.setattr(Path, "replace", lambda source, target: (action(), move(source, target))[1])


def test_a_rerun_leaves_no_stale_file(out):
    assert release(out, "new", "bc")
    assert whole(out) == "new"


def test_a_failure_in_writing_changes_nothing(out):
    before = contents(out)
    with pytest.raises(ZeroDivisionError):
        release(out, "new", "b", c=lambda path: 1 / 0)
    assert contents(out) == before


@pytest.mark.parametrize("step", range(6))
def test_a_failure_at_any_move_changes_nothing(out, step, monkeypatch):
    before, steps = contents(out), iter(range(99))
    before_each_move(monkeypatch, lambda: 1 / (next(steps) - step))
    with pytest.raises(ZeroDivisionError):
        release(out, "new", "bc")
    assert contents(out) == before


def test_a_kill_at_any_move_leaves_no_false_receipt_and_a_rerun_mends_it(out, tmp_path_factory, monkeypatch):
    copies = []
    with monkeypatch.context() as patch:
        before_each_move(
            patch, lambda: copies.append(shutil.copytree(out, tmp_path_factory.mktemp("c") / "o"))
        )
        release(out, "new", "bc")
    assert len(copies) == 6
    assert [verify_folder(copies[0])[1][name] for name in "ab"] == ["ok", "ok"]
    for copy in copies[1:]:
        assert json.loads((copy / "receipt.json").read_text())["files"] == []
        with pytest.raises(ValueError, match="INCOMPLETE"):
            verify_folder(copy)
    for copy in copies:
        release(copy, "third", "d")
        assert whole(copy) == "third"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_a_whole_release(out, number, monkeypatch):
    earlier = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            release(out, "new", "b", c=lambda path: (signal.raise_signal(number), path.write_text("new")))
        assert whole(out) == "new"
        before_each_move(monkeypatch, lambda: signal.raise_signal(number))
        with pytest.raises(KeyboardInterrupt):
            release(out, "third", "bc")
        assert whole(out) == "third"
    finally:
        signal.signal(number, earlier)


def test_runs_at_once_take_turns(out):
    tags = ["ab", "bc", "cd", "ad"]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda tag: release(out, tag, tag), tags))
    assert whole(out) in tags


def test_a_foreign_file_or_receipt_is_never_replaced(out):
    with pytest.raises(FileExistsError, match="notes"):
        check_folder(out, ["notes"])
    with pytest.raises(FileExistsError, match="notes"):
        release(out, "new", ["notes"])
    assert whole(out) == "old"
    (out / "receipt.json").write_text('{"shop": "bakery"}')
    with pytest.raises(ValueError, match="not an npm-toolkit receipt"):
        release(out, "new", "c")


@pytest.mark.parametrize("name", ["a", "plot"])
def test_a_ledger_is_not_replaced_though_listed_or_chosen(out, name):
    (out / name).unlink(missing_ok=True)
    ledger = nt.Ledger.create(out / name, 1, 1e-6)
    with pytest.raises(FileExistsError, match="ledger"):
        write_folder(out, {"plot": Path.touch}, {"statement": "new"}, chosen=["plot"])
    assert ledger.spent == 0
    assert verify_folder(out)[0]["statement"] == "old"


def test_a_receipt_reaches_nothing_outside_its_folder(out):
    outside = out.parent / "outside"
    outside.write_text("kept")
    (out / "link").symlink_to(outside)
    (out / "folder").mkdir()
    listed = ["a", "b", "../outside", str(outside), "link", "folder", "..", ".", ""]
    (out / "receipt.json").write_text(json.dumps({"statement": "", "files": listed}))
    with pytest.raises(ValueError, match="not a file of that folder"):
        verify_folder(out)
    release(out, "new", "c")
    assert outside.read_text() == "kept"
    assert sorted(path.name for path in out.iterdir()) == ["c", "folder", "notes", "receipt.json"]


def test_a_receipt_without_hashes_still_owns_its_files(out):
    (out / "receipt.json").write_text(json.dumps({"statement": "old", "files": ["a", "b"]}))
    assert verify_folder(out)[1]["a"] == "no hash"
    assert release(out, "new", "b")
    assert whole(out) == "new"
