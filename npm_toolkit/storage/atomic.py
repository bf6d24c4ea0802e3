"""Replace a file whole or not at all, and never a ledger."""

import glob
import os
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

# A scratch name keeps this many characters of its target's, so that it stays within the system's limit.
NAME_LENGTH = 40
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the same name, and move it to `path` if the block succeeds."""
    with _staged(path) as (scratch, target):
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            check_replaceable(target)  # It may have changed while the block ran.
            shutil.copymode(target, scratch)
        scratch.replace(target)
        sync_folder(target.parent)


def check_writable(path: Path) -> None:
    """Try out `atomic_path`, so that it fails before any work is done or any budget spent."""
    with _staged(path) as (scratch, _):
        scratch.write_bytes(b"0")


def check_replaceable(path: Path) -> None:
    """Raise if the file at `path` must not, or cannot, be replaced or removed."""
    if _is_ledger(path) or _is_ledger(Path(str(path).removesuffix("-journal"))):
        raise FileExistsError(
            f"{path.name} belongs to a ledger, which is never overwritten. Use another name"
        )
    if sys.platform == "win32" and path.is_file():
        try:
            path.open("rb+").close()
        except PermissionError:
            raise PermissionError(f"{path.name} is read-only, or open in another program. Close it") from None


def sync_folder(folder: Path) -> None:
    """Put a folder's list of names on the disk, where that can be done. Windows refuses."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def failures_named(path: str | os.PathLike[str]) -> Iterator[None]:
    """Reword the block's OSError so that it names `path`, and no scratch file."""
    try:
        yield
    except OSError as error:
        failure = type(error)(f"Cannot write {path}: {str(error.strerror or error).rstrip('.')}.")
        # Setting errno alone keeps the code for callers, and leaves the message as it is.
        failure.errno = error.errno
        raise failure from error


@contextmanager
def _staged(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """Check `path`, and yield a scratch path and the file that it is to replace."""
    target = Path(path).resolve()
    with failures_named(path):
        if not target.parent.is_dir():
            raise FileNotFoundError(f"the folder {target.parent} does not exist")
        if target.exists() and not target.is_file():
            raise OSError("it exists and is not a regular file")
        check_replaceable(target)
        with scratch_folder(target) as folder:
            yield folder / target.name, target


def _is_ledger(path: Path) -> bool:
    if not path.is_file():
        return False
    from npm_toolkit.privacy.ledger_store import is_ledger  # It loads SciPy, which is slow to start.

    return is_ledger(path)


@contextmanager
def signals_held() -> Iterator[None]:
    """Put off Ctrl-C and requests to stop until the block ends."""
    held: list[int] = []
    # A signal mask would not do, since another thread would receive the signal and end the process.
    names = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    earlier = {
        number: signal.signal(number, lambda caught, _: held.append(caught))
        for number in numbers
        if signal.getsignal(number) not in (None, signal.SIG_IGN)
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        for number in dict.fromkeys(held):
            signal.raise_signal(number)


@contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder on the disk of `target`. First remove those that killed runs left for it."""
    prefix = f".{target.name[-NAME_LENGTH:]}.npm-toolkit-"
    # A run makes "work" only once it holds its lock, so one that is just starting is not taken for dead.
    for work in list(target.parent.glob(f"{glob.escape(prefix)}*/work")):
        with suppress(OSError):  # A live run holds its lock, and the timeout is an OSError.
            with FileLock(work.with_name("lock"), timeout=0):
                shutil.rmtree(work)
            shutil.rmtree(work.parent)
    folder = target.with_name(prefix + secrets.token_hex(4))
    folder.mkdir()
    try:
        with ExitStack() as stack:
            with suppress(OSError):  # On a disk without locks, nothing is ever taken for abandoned.
                stack.enter_context(FileLock(folder / "lock"))
            (folder / "work").mkdir()
            yield folder / "work"
    finally:
        shutil.rmtree(folder, ignore_errors=True)
