"""The runs that are kept in `.mlx_notebook/`, which several kernels may share."""

import fcntl
import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import date, datetime
from pathlib import Path
from typing import Any, cast

from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.store import migrations
from mlx_notebook.store.runs.database import TABLES, Batch, Database, connect, dumps
from mlx_notebook.store.runs.own_database import OwnDatabase

FOLDER, FILE = ".mlx_notebook", "runs.sqlite"
DEFAULT_BYTES = 2 * 10**9
BUSY_SECONDS = 10  # how long another kernel's write is waited for
ROWS_A_DELETION = 5_000  # A large run is deleted in steps, between which other kernels can write.
NOT_LISTED = "{}"  # the summary of a run that is still being made, or is being deleted
_TABLES_OF_A_RUN = ("rows", "results", "shared")


def folder_here() -> Path:
    return Path(FOLDER).absolute()


class KeptRun:
    """A run while it is written. If the last run of the same sweep is unfinished, it carries that one on."""

    def __init__(self, folder: Path, limit: int, sweep: str, token: str, today: date, is_fresh: bool) -> None:
        """Raises OSError, sqlite3.Error or ChatError if the folder cannot be used."""
        _make_folder(folder)
        self._folder, self._limit = folder, limit
        self.database = database = _open(folder)
        self.carried_on: dict[int, _Claim] = {}  # the unfinished runs that came before it, by number
        self.today, origin = today, token
        with database.lock, database.connection:
            database.query("BEGIN IMMEDIATE")
            select = "SELECT origin, today, ended FROM runs WHERE sweep = ? ORDER BY number DESC LIMIT 1"
            for earlier, day, has_ended in database.query(select, sweep):
                if not (is_fresh or has_ended):
                    numbers = database.query("SELECT number FROM runs WHERE origin = ?", earlier)
                    self.carried_on = {number: claim for (number,) in numbers if (claim := _claim(folder, number))}
                if self.carried_on:
                    self.today, origin = date.fromisoformat(day), earlier
            values = token, sweep, origin, datetime.now().isoformat(timespec="seconds"), str(self.today), NOT_LISTED
            insert = "INSERT INTO runs (token, sweep, origin, began, today, summary, ended, outline)"
            cursor = database.connection.execute(f"{insert} VALUES (?, ?, ?, ?, ?, ?, 0, '{{}}')", values)
            self.number = cast(int, cursor.lastrowid)
            self._claim = _Claim(folder / f"{self.number}.lock")

    def write(self, batch: Batch, summary: dict[str, Any]) -> None:
        if self._claim.is_deleted:  # SQLite would go on writing to a file that has no name.
            raise ChatError("it was deleted while the sweep ran.")
        self.database.write(batch, self.number, dumps(summary))

    def describe(self, outline: dict[str, Any], has_ended: bool = False) -> None:
        update = "UPDATE runs SET outline = ?, ended = ? WHERE number = ?"
        self.database.query(update, dumps(outline), has_ended, self.number)

    def drop_superseded(self) -> None:
        """Delete each run that it carried on, unless that one has a result which this one lacks."""
        lacking = "SELECT 1 FROM results old WHERE run = ? AND NOT EXISTS"
        lacking += " (SELECT 1 FROM results WHERE key = old.key AND run = ?) LIMIT 1"
        for number in self.carried_on:
            if not self.database.query(lacking, number, self.number):
                _delete(self.database, number)

    def make_room(self) -> None:
        """Delete the oldest runs, finished ones first, until all fit. One that is being written always stays."""
        if self._fits():
            return
        for (number,) in self.database.query("SELECT number FROM runs ORDER BY ended DESC, number"):
            if not self._fits() and (claim := _claim(self._folder, number)):
                with closing(claim):
                    _delete(self.database, number)

    def _fits(self) -> bool:
        [(size,)] = self.database.query("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        return bool(size <= self._limit)

    def close(self) -> None:
        with suppress(sqlite3.Error), self.database.lock:
            self.database.connection.close()
        for claim in (self._claim, *self.carried_on.values()):
            claim.close()


class _Claim:
    """A lock that says that a run is in use. The system releases it if the kernel dies."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self._file.close()
            raise
        _claims.add(self)

    @property
    def is_deleted(self) -> bool:
        return not os.fstat(self._file.fileno()).st_nlink

    def close(self) -> None:
        with suppress(OSError):
            if not self.is_deleted:  # Otherwise the name may be another run's by now.
                os.unlink(self._file.name)
        self.leave_to_parent()

    def leave_to_parent(self) -> None:
        self._file.close()
        _claims.discard(self)


_claims: set[_Claim] = set()


def _leave_claims_to_parent() -> None:
    """A forked worker that outlived its kernel would otherwise keep the run from being carried on."""
    for claim in list(_claims):
        claim.leave_to_parent()


os.register_at_fork(after_in_child=_leave_claims_to_parent)


def _claim(folder: Path, number: int) -> _Claim | None:
    try:
        return _Claim(folder / f"{number}.lock")
    except BlockingIOError:
        return None


def _delete(database: Database, number: int) -> None:
    # If this is cut short, what is left is not listed, and is the next to go.
    database.query(
        "UPDATE runs SET ended = 1, sweep = '', origin = '', summary = ? WHERE number = ?", NOT_LISTED, number
    )
    for table in _TABLES_OF_A_RUN:
        while database.query(f"SELECT 1 FROM {table} WHERE run = ? LIMIT 1", number):
            some = f"SELECT rowid FROM {table} WHERE run = ? LIMIT {ROWS_A_DELETION}"
            database.query(f"DELETE FROM {table} WHERE rowid IN ({some})", number)
    database.query("DELETE FROM runs WHERE number = ?", number)


def _make_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    if not (ignore := folder / ".gitignore").exists():
        ignore.write_text("*\n")
    with suppress(FileExistsError):
        os.close(os.open(folder / FILE, os.O_CREAT | os.O_EXCL, 0o600))


def _open(folder: Path) -> Database:
    database = Database(connect(str(folder / FILE), BUSY_SECONDS))
    try:
        # Changing to a write-ahead log does not wait for other kernels, so they take turns here.
        with (folder / ".gitignore").open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if not database.query("SELECT 1 FROM sqlite_master"):
                version = f"PRAGMA user_version = {migrations.VERSIONS['runs']}"
                database.connection.executescript(
                    f"PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; BEGIN; {TABLES} {version}; COMMIT"
                )
        migrations.check_version("runs", database.query("PRAGMA user_version")[0][0])
        # A commit then survives the kernel's death without waiting for the disk.
        database.query("PRAGMA synchronous = NORMAL")
    except BaseException:
        database.connection.close()
        raise
    return database


def describe_failure(error: BaseException) -> str:
    """Why the folder cannot be used, and what to do about it."""
    if isinstance(error, ChatError):
        return f"{FOLDER}: {error}"
    if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
        return f"Another program has kept {FOLDER} locked for {BUSY_SECONDS} s. Close it, or let it finish."
    if isinstance(error, OSError) or getattr(error, "sqlite_errorname", "SQLITE_ERROR") not in _DAMAGE:
        cause = error.strerror if isinstance(error, OSError) else one_line(error)
        return f"{FOLDER} cannot be written ({cause}). Make room on its disk, or check its permissions."
    return f"{FOLDER} is damaged ({one_line(error)}). `%chat forget` deletes it."


_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_CORRUPT_INDEX", "SQLITE_NOTADB", "SQLITE_ERROR")


@contextmanager
def _reading(folder: Path) -> Iterator[Database]:
    """Raises ChatError for any failure. A folder that is not there reads as an empty one."""
    try:
        database = _open(folder) if (folder / FILE).exists() else OwnDatabase()
        with closing(database.connection):
            yield database
    except (OSError, sqlite3.Error, ValueError) as error:
        raise ChatError(describe_failure(error)) from None


def list_runs(folder: Path) -> list[dict[str, Any]]:
    """Each run's `number`, `token`, `when` and `ended`, and its summary. The newest is first."""
    select = "SELECT number, token, began, ended, summary FROM runs WHERE summary != ? ORDER BY number DESC"
    with _reading(folder) as database:
        found = database.query(select, NOT_LISTED)
        return [
            {"number": number, "token": token, "when": datetime.fromisoformat(began), "ended": bool(ended)}
            | json.loads(summary)
            for number, token, began, ended, summary in found
        ]


def copy_run(folder: Path, name: int | str) -> tuple[dict[str, Any], OwnDatabase] | None:
    """The outline and the rows of the run with this number or token, or None if there is none."""
    with _reading(folder) as database:
        database.query("BEGIN")  # Another kernel may be deleting it.
        find = "SELECT number, outline FROM runs WHERE ? IN (number, token) AND summary != ?"
        for number, outline in database.query(find, name, NOT_LISTED):
            own, execute, count = OwnDatabase(), database.connection.execute, 0
            shared = execute("SELECT digest, content FROM shared WHERE run = ?", [number])
            while some := shared.fetchmany(10):
                own.add(Batch(shared=some))
            select = "SELECT entry, sort_keys, record FROM rows WHERE run = ? ORDER BY position"
            rows = execute(select, [number])
            while some := rows.fetchmany(1000):
                own.add(Batch(rows=[(at, row[0], row[1], row[2]) for at, row in enumerate(some, count)]))
                count += len(some)
            return json.loads(outline), own
    return None


def forget(folder: Path) -> int:
    """Delete the folder, and return the bytes that it took."""
    try:
        size = sum(path.stat().st_size for path in folder.iterdir())
        shutil.rmtree(folder)
    except FileNotFoundError:
        return 0
    except OSError as error:
        raise ChatError(f"Cannot delete {FOLDER}: {error.strerror}. Delete that folder yourself.") from None
    return size
