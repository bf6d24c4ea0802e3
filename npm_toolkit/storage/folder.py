"""A folder that holds one whole release, and a place to keep a paid result that could not be written."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path, PureWindowsPath
from typing import Any

from filelock import FileLock

from npm_toolkit.storage.atomic import (
    NAME_LENGTH,
    check_replaceable,
    failures_named,
    scratch_folder,
    signals_held,
    sync_folder,
)

RECEIPT = "receipt.json"
_LOCK = ".npm-toolkit-lock"
_LISTS = ("files", "personal_files", "unfinished")
_UNFINISHED = "INCOMPLETE: a run was killed while it replaced these files. Publish none, and run it again."

Writer = Callable[[Path], object]


def check_folder(folder: Path, names: Iterable[str]) -> list[str]:
    """Refuse if writing `names` would replace a file that is not ours. Return the earlier release's files."""
    with _locked(folder):
        earlier = _earlier_files(folder, names)
    with failures_named(folder):
        for name in earlier:
            check_replaceable(folder / name)
    return earlier


def write_folder(
    folder: Path,
    writers: Mapping[str, Writer],
    record: Mapping[str, Any],
    *,
    personal: Collection[str] = (),
    chosen: Collection[str] = (),
) -> bool:
    """Replace the release in `folder`, whole or not at all, and say whether there was one.

    `personal` files are not listed as publishable. `chosen` files were named by the caller, and so may
    replace a file that no receipt lists.
    """
    with (
        failures_named(folder),
        _locked(folder),
        signals_held(),
        scratch_folder(folder / RECEIPT) as stage,
    ):
        earlier = _earlier_files(folder, (name for name in writers if name not in chosen))
        replaces = (folder / RECEIPT).exists()
        (stage / "new").mkdir()
        fill_folder(stage / "new", writers, record, personal)
        _swap(folder, stage, earlier, list(writers))
    return replaces


def fill_folder(
    folder: Path, writers: Mapping[str, Writer], record: Mapping[str, Any], personal: Collection[str] = ()
) -> None:
    """Write a release in an empty folder, its receipt last."""
    for name, write in writers.items():
        write(folder / name)
    listing: dict[str, Any] = {"files": [name for name in writers if name not in personal]}
    if personal:
        listing["personal_files"] = list(personal)
    # The receipt is published, and a personal file's hash would confirm a guess at its rows.
    listing["sha256"] = {name: _sha256(folder / name) for name in listing["files"]}
    _write_json(folder / RECEIPT, {**record, **listing})


def verify_folder(folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the receipt, and for each file "ok", "differs", "missing", "no hash" or "not listed"."""
    # No lock is taken, as the folder may be read-only. Files that a run is replacing fail their check.
    record = _read_receipt(folder)
    if record is None:
        raise FileNotFoundError(f"{folder} holds no release: it has no {RECEIPT}.")
    if "unfinished" in record:
        raise ValueError(f"{folder} is {_UNFINISHED}")
    states = dict.fromkeys(sorted({path.name for path in folder.iterdir()} - {RECEIPT, _LOCK}), "not listed")
    for name in _listed(record):
        if not _is_plain(name):
            raise ValueError(f"{folder / RECEIPT} lists {name!r}, which is not a file of that folder.")
        if not (folder / name).is_file():
            states[name] = "missing"
        elif name in record.get("personal_files", ()):
            states[name] = "unchecked"
        elif "sha256" not in record and "version" not in record:
            states[name] = "no hash"
        else:
            same = _sha256(folder / name) == record.get("sha256", {}).get(name)
            states[name] = "ok" if same else "differs"
    return record, states


def _swap(folder: Path, stage: Path, earlier: list[str], names: list[str]) -> None:
    """Move the staged files in. Meanwhile the receipt says INCOMPLETE, and lists the files touched."""
    old = stage / "old"
    new = stage / "new"
    receipt = folder / RECEIPT
    old.mkdir()
    touched = list(dict.fromkeys([*earlier, *names]))
    for name in touched:
        check_replaceable(folder / name)
    for name in [*names, RECEIPT]:
        if (folder / name).is_file():
            shutil.copymode(folder / name, new / name)
    if receipt.exists():
        shutil.copy2(receipt, old / RECEIPT)
    _write_json(stage / RECEIPT, {"statement": _UNFINISHED, "files": [], "unfinished": touched})
    moves = [(folder / name, old / name) for name in touched if os.path.lexists(folder / name)]
    moves += [(new / name, folder / name) for name in names]
    done = []
    (stage / RECEIPT).replace(receipt)
    try:
        sync_folder(folder)
        for source, target in moves:
            source.replace(target)
            done.append((source, target))
        sync_folder(folder)
        (new / RECEIPT).replace(receipt)
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        if (old / RECEIPT).exists():
            (old / RECEIPT).replace(receipt)
        else:
            receipt.unlink()
        raise
    sync_folder(folder)


def _earlier_files(folder: Path, names: Iterable[str]) -> list[str]:
    listed = _listed(_read_receipt(folder) or {})
    ours = [name for name in listed if _is_plain(name) and not (folder / name).is_dir()]
    for name in names:
        if name not in ours and os.path.lexists(folder / name):
            raise FileExistsError(
                f"{folder / name} exists, and no {RECEIPT} lists it as part of a release. "
                "Move it, or choose another folder."
            )
    return ours


def _read_receipt(folder: Path) -> dict[str, Any] | None:
    path = folder / RECEIPT
    if not os.path.lexists(path):
        return None
    with suppress(ValueError):
        match record := json.loads(path.read_bytes()):
            case {"statement": str(), "files": list()} if (
                all(isinstance(record.get(key, []), list) for key in _LISTS)
                and all(isinstance(name, str) for name in _listed(record))
                and isinstance(record.get("sha256", {}), dict)
            ):
                return dict(record)
    raise ValueError(
        f"{path} is damaged or is not an npm-toolkit receipt. Restore it, or use another folder."
    )


def _listed(record: Mapping[str, Any]) -> list[str]:
    return [name for key in _LISTS for name in record.get(key, [])]


def _is_plain(name: str) -> bool:
    """Say whether a name stays in its folder. Windows has the stricter rules."""
    return PureWindowsPath(name).name == name and name not in ("", "..", RECEIPT, _LOCK)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_json(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        print(json.dumps(record, indent=2, ensure_ascii=False), file=file, flush=True)
        os.fsync(file.fileno())


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Wait for other runs, and leave no file behind. filelock tries again if its file was removed."""
    with FileLock(folder / _LOCK):
        try:
            yield
        finally:
            with suppress(OSError):  # On Windows, filelock removes it.
                (folder / _LOCK).unlink()


@contextmanager
def kept_on_failure(target: Path, writers: Sequence[Writer]) -> Iterator[None]:
    """If the block fails to write `target`, keep the result in a new folder, and name that in the error.

    Each of `writers` fills an empty folder. The first that succeeds is used.
    """
    try:
        yield
    except Exception as error:
        # Beside `target` or, failing that, in the system's temporary folder.
        for write, parent in product(writers, (target.absolute().parent, None)):
            if kept := _filled_folder(write, f"{target.absolute().stem[:NAME_LENGTH]}-kept-", parent):
                kind = type(error) if isinstance(error, OSError) else OSError
                raise kind(
                    f"{str(error).rstrip('.')}. The private result is kept in {kept}. "
                    "Take it from there: another run would spend budget again."
                ) from error
        raise


def _filled_folder(write: Writer, prefix: str, parent: Path | None) -> Path | None:
    """Return a new folder that `write` has filled. If that fails, leave none."""
    with suppress(Exception), ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        cleanup.callback(shutil.rmtree, folder)
        write(folder)
        cleanup.pop_all()
        return folder
    return None
