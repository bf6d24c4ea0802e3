"""A folder that holds one whole release, beside files that are not ours."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from npm_toolkit.runtime.atomic import signals_held

RECEIPT = "receipt.json"
_STAGE = ".npm-toolkit-staging"
_LISTS = ("files", "personal_files", "unfinished")
_UNFINISHED = "INCOMPLETE: a run was killed while it replaced these files. Publish none, and run it again."

Writer = Callable[[Path], object]


def check_folder(folder: Path, names: Iterable[str]) -> list[str]:
    """Refuse if writing `names` would replace a file that is not ours. Return the earlier release's files."""
    with _locked(folder):
        return _earlier_files(folder, names)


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
    stage = folder / _STAGE
    with _locked(folder), signals_held() as signals:
        earlier = _earlier_files(folder, (name for name in writers if name not in chosen))
        replaces = (folder / RECEIPT).exists()
        if sys.platform != "win32" and stage.exists():
            shutil.rmtree(stage)  # We hold the lock, so its run was killed.
        stage.mkdir()
        try:
            new = stage / "new"
            new.mkdir()
            for name, write in writers.items():
                write(new / name)
                if signals:
                    raise InterruptedError(f"Stopped before the release was written. {folder} is unchanged.")
            listing: dict[str, Any] = {"files": [name for name in writers if name not in personal]}
            listing |= {"personal_files": list(personal)} if personal else {}
            # The receipt is published, and a personal file's hash would confirm a guess at its rows.
            listing["sha256"] = {name: _sha256(new / name) for name in listing["files"]}
            _write_json(new / RECEIPT, {**record, **listing})
            _swap(folder, stage, earlier, list(writers))
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    return replaces


def verify_folder(folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the receipt, and for each file "ok", "differs", "missing", "no hash" or "not listed"."""
    with _locked(folder):
        record = _read_receipt(folder)
        if record is None:
            raise FileNotFoundError(f"{folder} holds no release: it has no {RECEIPT}.")
        if "unfinished" in record:
            raise ValueError(f"{folder} is {_UNFINISHED}")
        states = dict.fromkeys(sorted({path.name for path in folder.iterdir()} - {RECEIPT}), "not listed")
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
    """Move the staged files in. Meanwhile the receipt vouches for nothing, but still says what is ours."""
    old, new, receipt = stage / "old", stage / "new", folder / RECEIPT
    old.mkdir()
    touched = list(dict.fromkeys([*earlier, *names]))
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
        _flush(folder)
        for source, target in moves:
            source.replace(target)
            done.append((source, target))
        _flush(folder)
        (new / RECEIPT).replace(receipt)
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        if (old / RECEIPT).exists():
            (old / RECEIPT).replace(receipt)
        else:
            receipt.unlink()
        raise
    _flush(folder)


def _earlier_files(folder: Path, names: Iterable[str]) -> list[str]:
    listed = _listed(_read_receipt(folder) or {})
    ours = [name for name in listed if _is_plain(name) and not (folder / name).is_dir()]
    for name in names:
        if name not in ours and os.path.lexists(folder / name):
            raise FileExistsError(
                f"Cannot write {folder / name}: it exists, and no {RECEIPT} lists it as part of a release. "
                "Move it, or choose another folder."
            )
    return ours


def _read_receipt(folder: Path) -> dict[str, Any] | None:
    path = folder / RECEIPT
    if not os.path.lexists(path):
        return None
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        record = None
    match record:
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
    return PureWindowsPath(name).name == name and name not in ("", "..", RECEIPT, _STAGE)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_json(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("w", encoding="utf-8") as file:
        print(json.dumps(record, indent=2, ensure_ascii=False), file=file, flush=True)
        os.fsync(file.fileno())


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(folder: Path) -> None:
    if sys.platform != "win32":
        with _opened(folder) as descriptor:
            os.fsync(descriptor)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Wait for other runs. Windows cannot lock a folder: there a second writer fails to make the stage."""
    if sys.platform == "win32":
        yield
    else:
        import fcntl

        with _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
