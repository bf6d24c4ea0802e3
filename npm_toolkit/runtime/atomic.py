"""Replace a file whole or not at all."""

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
# The end of a name holds its suffix, and the whole of a long one leaves no room for a prefix.
_NAME_LENGTH = 50


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, and move it to `path` if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it exists and is not a regular file.")
    scratch = target.with_name(f".{secrets.token_hex(4)}.{target.name[-_NAME_LENGTH:]}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        failure = type(error)(f"Cannot write {path}: {error.strerror or error}.")
        # Without a strerror too, the number does not change how the error prints.
        failure.errno = error.errno
        raise failure from error
    finally:
        # On a read-only disk this fails too, and would hide the cause.
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def signals_held() -> Iterator[list[int]]:
    """Put off Ctrl-C and requests to stop until the block ends. Yield those that have come so far."""
    held: list[int] = []
    # Handlers, not a mask: a signal that this thread masks would end the process through another thread.
    names = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    earlier = {
        number: signal.signal(number, lambda caught, _: held.append(caught))
        for number in numbers
        if signal.getsignal(number) not in (None, signal.SIG_IGN)
    }
    try:
        yield held
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        for number in dict.fromkeys(held):
            signal.raise_signal(number)
