import errno
import subprocess
import sys

import pytest

import npm_toolkit as nt
from npm_toolkit.storage.atomic import atomic_path


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_write_leaves_the_old_file_whole(failure, tmp_path):
    target = tmp_path / "out.csv"
    target.write_text("old")
    with pytest.raises(type(failure)), atomic_path(target) as scratch:
        scratch.write_text("half of the n")
        raise failure
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    target = tmp_path / "out.csv"
    target.touch(0o600)
    with atomic_path(target) as scratch:
        scratch.write_text("new")
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)


def test_a_failed_write_names_its_path(tmp_path):
    with pytest.raises(OSError, match=r"Cannot write .*out\.csv: No space") as raised:  # noqa: SIM117
        with atomic_path(tmp_path / "out.csv"):
            raise OSError(errno.ENOSPC, "No space left on device")
    assert raised.value.errno == errno.ENOSPC


WRITER = """
import sys
from npm_toolkit.storage.atomic import atomic_path
with atomic_path(sys.argv[1]) as scratch:
    scratch.write_text("theirs")
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("killed", [True, False])
def test_a_write_removes_the_copy_of_a_killed_run_and_spares_a_live_one(killed, tmp_path):
    target = tmp_path / "out[1].csv"
    command = [sys.executable, "-c", WRITER, target]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()
        if killed:
            other.kill()
            other.wait()
        with atomic_path(target) as scratch:
            scratch.write_text("ours")
        if not killed:
            other.communicate(b"\n")
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_text() == ("ours" if killed else "theirs")


@pytest.mark.parametrize("name", ["l.csv", "l.csv-journal", "link"])
def test_no_part_of_a_ledger_is_overwritten(name, tmp_path):
    ledger = nt.Ledger.create(tmp_path / "l.csv", 1, 1e-6)
    (tmp_path / "link").symlink_to("l.csv")
    with pytest.raises(FileExistsError, match="belongs to a ledger"), atomic_path(tmp_path / name) as scratch:
        scratch.write_text("new")
    assert ledger.spent == 0


def test_a_ledger_made_during_the_write_is_not_overwritten(tmp_path):
    with pytest.raises(FileExistsError, match="belongs to a ledger"), atomic_path(tmp_path / "l") as scratch:
        scratch.write_text("new")
        ledger = nt.Ledger.create(tmp_path / "l", 1, 1e-6)
    assert ledger.spent == 0
