"""The record of a run: each input, the files that it was made of, and its outcome."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from radedge.core.results import Line
from radedge.errors import UsageError
from radedge.system.files import private

VERSION = 1

# Paths are bytes and the rest is JSON, because a file's name need not be valid text.
_SCHEMA = f"""
BEGIN;
CREATE TABLE run (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE inputs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    status TEXT NOT NULL,
    named INTEGER NOT NULL,
    facts TEXT NOT NULL,
    tally TEXT,
    likeness TEXT,
    digest TEXT,
    original INTEGER REFERENCES inputs ON DELETE CASCADE
);
CREATE TABLE files (
    path BLOB PRIMARY KEY,
    input INTEGER NOT NULL REFERENCES inputs ON DELETE CASCADE,
    name BLOB NOT NULL,
    size INTEGER NOT NULL,
    modified INTEGER NOT NULL,
    changed INTEGER NOT NULL
);
CREATE TABLE results (input INTEGER PRIMARY KEY REFERENCES inputs ON DELETE CASCADE, lines TEXT NOT NULL);
CREATE INDEX twins ON inputs (likeness, digest, original);
CREATE INDEX copies ON inputs (original);
CREATE INDEX members ON files (input);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_ROW = "SELECT id, status, named, original, (SELECT count(*) FROM files WHERE input = id) FROM inputs"


class Stamp(NamedTuple):
    """A file as it was, under its real path. One that cannot be seen has a size of -1."""

    path: bytes
    size: int
    modified: int
    changed: int
    """The inode's time of change. A program can set ``modified`` back, as unzip does, but not this."""

    @classmethod
    def of(cls, path: str | bytes | os.PathLike[str]) -> Stamp:
        real = os.path.realpath(os.fsencode(path))
        try:
            status = os.stat(real)  # noqa: PTH116 (the name is bytes)
        except (OSError, ValueError):
            return cls(real, -1, 0, 0)
        return cls(real, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def now(self) -> Stamp:
        return Stamp.of(self.path)

    @property
    def is_missing(self) -> bool:
        return self.size < 0

    @property
    def name(self) -> bytes:
        return self.path.rpartition(b"/")[2]


class Row(NamedTuple):
    id: int
    status: str
    """``pending``, or what ``status_of`` gives for its lines."""
    named: bool
    original: int | None
    """The input that it is a duplicate of."""
    files: int

    @property
    def is_judged(self) -> bool:
        """Whether the model has had its say, which stands for as long as the content does."""
        return self.status in ("ok", "declined")


class Ledger:
    """Opening it locks the run folder, until it is closed or the process ends in any way."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.exists():  # Closing a file drops this process's locks on it.
            os.close(private(str(path), os.O_CREAT | os.O_WRONLY))
        with self._faults():
            self._db = sqlite3.connect(path, timeout=0, isolation_level=None)
        try:
            # With an exclusive lock the log needs no shared memory, so it works on network disks too.
            for setting in (
                "locking_mode = EXCLUSIVE",
                "journal_mode = WAL",
                "synchronous = NORMAL",
                "foreign_keys = ON",
            ):
                self._run(f"PRAGMA {setting}")
            with self.transaction():
                ((version,),) = self._run("PRAGMA user_version")
            if version > VERSION:
                raise UsageError(
                    f"{path}: it has version {version}, and this radedge reads {VERSION}. Upgrade radedge."
                )
            if not version:
                if self._run("SELECT 1 FROM sqlite_master"):
                    raise UsageError(f"{path}: radedge did not write it. Move it, or change -o.")
                with self._faults():
                    self._db.executescript(_SCHEMA)
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._run("BEGIN EXCLUSIVE")
        try:
            yield
            self._run("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.rollback()

    def get(self, key: str) -> Any:
        rows = self._run("SELECT value FROM run WHERE key = ?", key)
        return json.loads(rows[0][0]) if rows else None

    def set(self, key: str, value: object) -> None:
        self._run("REPLACE INTO run VALUES (?, ?)", key, json.dumps(value))

    def clear(self) -> None:
        with self.transaction():
            self._run("DELETE FROM inputs")
            self._run("DELETE FROM run")
            self._run("DELETE FROM sqlite_sequence")

    def row(self, number: int) -> Row | None:
        return next((Row(*row) for row in self._run(f"{_ROW} WHERE id = ?", number)), None)

    def owner(self, path: bytes) -> tuple[Row, Stamp] | None:
        """The input that a file is part of, and what the file was then."""
        for number, *rest in self._run(
            "SELECT input, size, modified, changed FROM files WHERE path = ?", path
        ):
            if row := self.row(number):
                return row, Stamp(path, *rest)
        return None

    def under(self, folder: bytes) -> list[tuple[bytes, Row]]:
        """Each file in a folder, whose name ends in a slash, with the input that it is part of."""
        query = "SELECT path, input FROM files WHERE path > ? AND path < ?"
        found = self._run(query, folder, folder + b"\xff")
        rows = {number: self.row(number) for number in {number for _, number in found}}
        return [(path, row) for path, number in found if (row := rows[number])]

    def stamps(self, number: int) -> list[Stamp]:
        query = "SELECT path, size, modified, changed FROM files WHERE input = ? ORDER BY rowid"
        return [Stamp(*row) for row in self._run(query, number)]

    def facts(self, number: int) -> dict[str, Any]:
        return dict(json.loads(self._run("SELECT facts FROM inputs WHERE id = ?", number)[0][0]))

    def lines(self, number: int) -> list[Line]:
        rows = self._run("SELECT lines FROM results WHERE input = ?", number)
        return list(json.loads(rows[0][0])) if rows else []

    def twins(self, likeness: str, digest: str | None) -> list[int]:
        """Inputs that are not duplicates themselves, with this likeness and digest, or none yet."""
        query = "SELECT id FROM inputs WHERE likeness = ? AND digest IS ? AND original IS NULL ORDER BY id"
        return [number for (number,) in self._run(query, likeness, digest)]

    def copies(self, number: int) -> list[int]:
        return [copy for (copy,) in self._run("SELECT id FROM inputs WHERE original = ?", number)]

    def has_like(self, likeness: str, besides: int | None) -> bool:
        return bool(
            self._run("SELECT 1 FROM inputs WHERE likeness = ? AND id IS NOT ? LIMIT 1", likeness, besides)
        )

    def content(self, number: int) -> tuple[str | None, str | None]:
        """Its likeness, and its digest once someone has read it."""
        ((likeness, digest),) = self._run("SELECT likeness, digest FROM inputs WHERE id = ?", number)
        return likeness, digest

    def add(
        self,
        number: int | None,
        stamps: Sequence[Stamp],
        facts: object,
        *,
        named: bool,
        likeness: str | None,
        digest: str | None,
    ) -> int:
        """A pending input. With a number, it takes that place in the order."""
        query = "INSERT INTO inputs (id, status, named, facts, likeness, digest) VALUES (?, ?, ?, ?, ?, ?)"
        self._run(query, number, "pending", named, json.dumps(facts), likeness, digest)
        ((number,),) = self._run("SELECT last_insert_rowid()")
        self.stamp(number, stamps)
        return int(number)

    def stamp(self, number: int, stamps: Sequence[Stamp]) -> None:
        self._run("DELETE FROM files WHERE input = ?", number)
        for stamp in stamps:
            self._run(
                "INSERT INTO files VALUES (?, ?, ?, ?, ?, ?)", stamp.path, number, stamp.name, *stamp[1:]
            )

    def reword(self, number: int, facts: object, lines: Sequence[Line]) -> None:
        self._run("UPDATE inputs SET facts = ? WHERE id = ?", json.dumps(facts), number)
        self._run("UPDATE results SET lines = ? WHERE input = ?", json.dumps(lines), number)

    def set_digest(self, number: int, digest: str | None) -> None:
        self._run("UPDATE inputs SET digest = ? WHERE id = ?", digest, number)

    def finish(
        self, number: int, status: str, lines: Sequence[Line], tally: object, original: int | None
    ) -> None:
        query = "UPDATE inputs SET status = ?, tally = ?, original = ? WHERE id = ?"
        self._run(query, status, json.dumps(tally), original, number)
        self._run("INSERT INTO results VALUES (?, ?)", number, json.dumps(lines, allow_nan=False))

    def remove(self, number: int) -> None:
        """With its duplicates, which are then inputs like any other."""
        self._run("DELETE FROM inputs WHERE id = ?", number)

    def rows(self) -> Iterator[Row]:
        return (Row(*row) for row in self._stream(f"{_ROW} ORDER BY id"))

    def tallies(self, wanted: Iterable[int]) -> Iterator[Any]:
        for number in wanted:
            for (tally,) in self._run("SELECT tally FROM inputs WHERE id = ? AND tally IS NOT NULL", number):
                yield json.loads(tally)

    def results(self) -> Iterator[tuple[dict[str, Any], list[Line]]]:
        """Each finished input's facts, with its digest, and lines, in the order of discovery."""
        for facts, digest, lines in self._stream(
            "SELECT facts, digest, lines FROM inputs JOIN results ON input = id ORDER BY id"
        ):
            yield json.loads(facts) | {"digest": digest}, json.loads(lines)

    def pending(self) -> Iterator[dict[str, Any]]:
        """The facts of each input that has no outcome yet."""
        for (facts,) in self._stream("SELECT facts FROM inputs WHERE status = 'pending' ORDER BY id"):
            yield json.loads(facts)

    def _run(self, query: str, *values: object) -> list[Any]:
        with self._faults():
            return self._db.execute(query, values).fetchall()

    def _stream(self, query: str) -> Iterator[Any]:
        with self._faults():
            yield from self._db.execute(query)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            if "locked" in str(error):
                raise UsageError(
                    f"{self.path.parent}: another run is using it. Wait for that to end, or change -o."
                ) from None
            raise UsageError(
                f"{self.path}: {error}. Check the disk and the permissions, then run this again to resume."
            ) from None
        except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise
        except sqlite3.DatabaseError as error:
            raise UsageError(
                f"{self.path}: it is damaged ({error}). Change -o, or delete it and add --force."
            ) from None
