"""Where a ledger's charges are kept: in one process, or in an SQLite file."""

import hashlib
import os
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn, Self

from npm_toolkit.privacy.accounting import Account, Charge, Cost, Guarantee
from npm_toolkit.privacy.units import Neighbours

_APPLICATION_ID = int.from_bytes(b"NPML")
_VERSION = 2
# A charge holds the file for milliseconds, so a wait this long means that another program has it.
_WAIT_SECONDS = 60.0
_TABLES = f"""
PRAGMA application_id = {_APPLICATION_ID};
CREATE TABLE ledger (id TEXT, epsilon REAL, delta REAL, selection_delta REAL, checksum TEXT);
CREATE TABLE charges (
    number INTEGER PRIMARY KEY, date TEXT, command TEXT, note TEXT, unit TEXT, grouped INTEGER,
    neighbours TEXT, max_change REAL, epsilon REAL, delta REAL, selection_delta REAL
);
"""
# From format 1, above, to format 2. It only adds columns, so no stored charge is rewritten.
_UPGRADE = (
    "ALTER TABLE ledger ADD pure_epsilon REAL DEFAULT 0",
    "ALTER TABLE charges ADD pure_epsilon REAL",
    "ALTER TABLE charges ADD mu REAL",
    "ALTER TABLE charges ADD protected_column TEXT",
    "ALTER TABLE charges ADD id TEXT",
    f"PRAGMA user_version = {_VERSION}",
)

# A child that is forked while another thread has a connection would find the file locked for ever.
_CONNECTED = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_CONNECTED.acquire, after_in_parent=_CONNECTED.release, after_in_child=_CONNECTED.release
    )


class BaseLedger:
    """The part of the public `Ledger` that a budget uses. A copy is the same object, so it resets nothing."""

    def __init__(self, store: "MemoryStore | FileStore", note: str = "", command: str = "") -> None:
        self._store = store
        self._note = note
        self._command = command

    def _account(self) -> Account:
        """Return the account, for a call that means to charge it."""
        self._store.check_process()
        return self._store.read()

    def _charge(self, charge: Charge) -> dict[str, Any]:
        """Check and record a charge, and return the fields by which a receipt names it."""
        charge = replace(
            charge,
            command=self._command or charge.command,
            note=charge.note or self._note,
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            id=secrets.token_hex(8),
        )
        number = self._store.add(charge)
        return {"ledger_id": self._store.id, "charge_number": number, "charge_id": charge.id}

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self

    __copy__ = __deepcopy__


class MemoryStore:
    """Charges that one process keeps, for all of its threads."""

    def __init__(self, cap: Guarantee) -> None:
        self.id = secrets.token_hex(16)
        self.cap = cap
        self._account = Account(cap)
        self._lock = threading.Lock()
        self._process = os.getpid()

    def read(self) -> Account:
        return self._account

    def add(self, charge: Charge) -> int:
        self.check_process()  # A fork copies the lock too, and may copy it held.
        with self._lock:
            self._account.check(charge)
            self._account = Account(self.cap, (*self._account.charges, charge))
            return len(self._account.charges)

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "This Ledger was made in another process, and a forked copy would keep its own count. "
                "Make the private calls in that process, or keep the ledger in a file with Ledger.create."
            )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Ledger in memory cannot be pickled, as the copy would keep its own count. Keep it in a file "
            "with Ledger.create, run in one process (n_jobs=1), or first use set_params(ledger=None)."
        )


class FileStore:
    """Charges in a file. Each use has its own connection, so a store can be pickled and forked."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).resolve()
        with self._transaction("DEFERRED") as database:
            self.id, account = self._load(database)
        self.cap = account.cap

    def address(self) -> tuple[str, str, tuple[float, ...]]:
        """Return the path, the ledger's id and its cap, as plain data for a pickle."""
        return str(self._path), self.id, astuple(self.cap)

    @classmethod
    def at_address(cls, path: str, ledger_id: str, cap: tuple[float, ...]) -> "FileStore":
        """Undo `address`. The file is not opened until it is used, and must then have this id."""
        store = cls.__new__(cls)
        store._path = Path(path)
        store.id = ledger_id
        store.cap = Guarantee(*cap)
        return store

    @staticmethod
    def initialize(path: Path, cap: Guarantee) -> None:
        """Write a ledger with no charges to a new file."""
        with _connect(path) as database:
            database.executescript(f"BEGIN; {_TABLES}")
            _upgrade(database)
            head = secrets.token_hex(16), *astuple(cap)
            database.execute("INSERT INTO ledger VALUES (?, ?, ?, ?, '', ?)", head)
            _commit(database)

    def read(self) -> Account:
        with self._transaction("DEFERRED") as database:
            return self._own_account(database)

    def check_process(self) -> None:
        """Any process may charge a file."""

    def add(self, charge: Charge) -> int:
        """Check and record a charge under one write lock. It is on the disk when its number is returned."""
        with self._transaction("IMMEDIATE") as database:
            account = self._own_account(database)
            account.check(charge)
            _upgrade(database)
            row = _as_row(charge)
            database.execute(f"INSERT INTO charges VALUES (NULL{', ?' * len(row)})", row)
            _commit(database)
        return len(account.charges) + 1

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        if not self._path.is_file():
            raise FileNotFoundError(
                f"There is no ledger at {self._path}. Check the path. If nothing was released yet, "
                "make one with Ledger.create or `npm-toolkit ledger create`."
            )
        try:
            with _connect(self._path) as database:
                database.execute(f"BEGIN {kind}")
                yield database
        except (sqlite3.Error, UnicodeDecodeError) as error:
            name = getattr(error, "sqlite_errorname", "")
            if any(cause in name for cause in ("BUSY", "CANTOPEN", "READONLY", "FULL", "IOERR", "PERM")):
                raise OSError(
                    f"Cannot use the ledger {self._path}: {error}. It and its folder must be writable, have "
                    "free space, and not be held by another program."
                ) from error
            raise self._damaged("SQLite cannot read it") from error

    def _own_account(self, database: sqlite3.Connection) -> Account:
        identity, account = self._load(database)
        if identity != self.id:
            raise ValueError(f"{self._path} was replaced by another ledger after it was opened. Put it back.")
        return account

    def _load(self, database: sqlite3.Connection) -> tuple[str, Account]:
        if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise self._damaged("it is empty, or another program's database")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if not 1 <= version <= _VERSION:
            raise ValueError(
                f"{self._path} is a ledger of format {version}, and this version reads up to format "
                f"{_VERSION}. Upgrade npm-toolkit."
            )
        heads, charges = _rows(database)
        if database.execute("SELECT checksum FROM ledger").fetchall() != [(_checksum(heads, charges),)]:
            raise self._damaged("its entries do not match their checksum")
        identity, *cap = heads[0]
        return identity, Account(Guarantee(*cap), tuple(_as_charge(*row[1:]) for row in charges))

    def _damaged(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._path} is damaged or is not a ledger: {reason}. Check the path, or restore a copy that "
            "has every release. A new ledger would forget what was spent."
        )


def is_ledger(path: Path) -> bool:
    # Closing any descriptor of a file drops this process's POSIX locks on it, so no thread may be connected.
    with _CONNECTED, path.open("rb") as file:
        header = file.read(72)
    # SQLite keeps a database's application id in bytes 68 to 71.
    return header.startswith(b"SQLite format 3") and int.from_bytes(header[68:]) == _APPLICATION_ID


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    # By path, since SQLite refuses a URI that names a server, as that of a Windows share does.
    with _CONNECTED, closing(sqlite3.connect(path, _WAIT_SECONDS, isolation_level=None)) as database:
        # EXTRA also syncs the journal's removal, without which a power cut could undo a commit.
        database.executescript("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON;")
        yield database


def _upgrade(database: sqlite3.Connection) -> None:
    """Bring the file to today's format in the open transaction, so that a crash leaves it as it was."""
    if database.execute("PRAGMA user_version").fetchone() != (_VERSION,):
        for statement in _UPGRADE:
            database.execute(statement)


def _rows(database: sqlite3.Connection) -> tuple[list[Any], list[Any]]:
    """Return every cell but the checksum, in either format."""
    return (
        [(*head[:4], *head[5:]) for head in database.execute("SELECT * FROM ledger")],
        database.execute("SELECT * FROM charges ORDER BY number").fetchall(),
    )


def _checksum(heads: list[Any], charges: list[Any]) -> str:
    """SQLite checks a file's structure, but would miss a changed number or a lost row."""
    return hashlib.sha256(ascii((heads, charges)).encode()).hexdigest()


def _commit(database: sqlite3.Connection) -> None:
    database.execute("UPDATE ledger SET checksum = ?", (_checksum(*_rows(database)),))
    database.execute("COMMIT")


def _as_row(charge: Charge) -> tuple[Any, ...]:
    labels = charge.date, charge.command, charge.note, charge.unit, charge.grouped
    neighbours = astuple(charge.neighbours) if charge.neighbours else (None, None)
    asked = charge.guarantee.epsilon, charge.guarantee.delta
    cost = charge.cost.selection_delta, charge.cost.pure_epsilon, charge.cost.mu
    return *labels, *neighbours, *asked, *cost, charge.column, charge.id


def _as_charge(date: str, command: str, note: str, unit: str, grouped: int, *rest: Any) -> Charge:
    neighbours = Neighbours(*rest[:2]) if rest[0] else None
    guarantee = Guarantee(*rest[2:5])
    pure_epsilon, mu, column, identity = rest[5:] or (None,) * 4
    # A call of format 1 was all pure if its δ was 0, and otherwise all Gaussian.
    cost = guarantee.cost if mu is None else Cost(pure_epsilon, mu, guarantee.selection_delta)
    return Charge(guarantee, cost, neighbours, command, unit, bool(grouped), column, note, date, identity)
