import errno

import pytest

from npm_toolkit.runtime.atomic import atomic_path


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
