"""The ledger's storage: an append-only list in SQLite, in which each entry's hash covers all entries before it.

Every read checks the hashes, so an entry that was changed or removed stops the node. Entries that were cut off the end
leave a valid chain, which is why the ledger also keeps marks.
"""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from dopafed_common.errors import UserError
from dopafed_common.formats.ledger import FORMAT

START = "0" * 64


class Link(NamedTuple):
    """One stored entry, with its JSON as `body`. Entries are numbered from 1."""

    number: int
    time: str
    body: str
    hash: str


def next_hash(head: str, time: str, body: str) -> str:
    """Return the hash of an entry that follows the one whose hash is `head`."""
    return hashlib.sha256(f"{head}\n{time}\n{body}".encode()).hexdigest()


class Chain:
    """An open chain. `length` and `head` are the number and the hash of the last entry that `unread` has given."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise _missing(path)
        self._path = path
        self.length = 0
        self.head = START
        self._connect()

    def _connect(self) -> None:
        with self._as_user_error():
            # A node's threads, one for each server, take turns with one ledger.
            self._database = sqlite3.connect(self._path, timeout=60, isolation_level=None, check_same_thread=False)
            # With these, a commit is on the disk when it returns, and the ledger is a single file to back up.
            # A write-ahead log would be faster, but whoever lost that file would forget the latest releases.
            self._database.executescript(
                "PRAGMA journal_mode = PERSIST; PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON;"
            )
            (self._format,) = self._database.execute("PRAGMA user_version").fetchone()
        if self._format not in range(1, FORMAT + 1):
            raise UserError(
                f"The ledger {self._path} has format {self._format}, which this version of dopafed does not know."
            )

    @staticmethod
    def create(path: Path) -> None:
        """Make an empty chain, unless there is one."""
        path.touch(mode=0o600)
        if path.stat().st_size == 0:
            database = sqlite3.connect(path)
            database.executescript(
                f"BEGIN; PRAGMA user_version = {FORMAT};"
                "CREATE TABLE entries (number INTEGER PRIMARY KEY, time TEXT NOT NULL, body TEXT NOT NULL,"
                " hash TEXT NOT NULL); COMMIT;"
            )
            database.close()

    def unread(self) -> Iterator[Link]:
        """Yield the entries that this object has not given out yet, each checked against the hash before it."""
        with self._as_user_error():
            rows = self._database.execute(
                "SELECT number, time, body, hash FROM entries WHERE number >= ? ORDER BY number", (self.length,)
            ).fetchall()
        if self.length:  # The first row is the last one that was read, and must still be the same.
            if not rows or rows[0][3] != self.head:
                raise self._altered(self.length)
            del rows[0]
        for number, time, body, stored in rows:
            if number != self.length + 1 or stored != next_hash(self.head, time, body):
                raise self._altered(self.length + 1)
            yield Link(number, time, body, stored)
            self.length, self.head = number, stored

    def has(self, number: int, link_hash: str) -> bool:
        """Return whether the entry of this number has this hash. A missing entry has the hash START."""
        with self._as_user_error():
            row = self._database.execute("SELECT hash FROM entries WHERE number = ?", (number,)).fetchone()
        return link_hash == (row[0] if row else START)

    @contextmanager
    def appending(self, body: str) -> Iterator[None]:
        """Shut out other writers, and add `body` durably unless the block raises. The block must read `unread`."""
        with self._as_user_error():
            self._database.execute("BEGIN IMMEDIATE")
            try:
                yield
                time = datetime.now(UTC).isoformat(timespec="seconds")
                row = (self.length + 1, time, body, next_hash(self.head, time, body))
                self._database.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", row)
                if self._format != FORMAT:
                    self._database.execute(f"PRAGMA user_version = {FORMAT}")
                self._database.execute("COMMIT")
                self._format = FORMAT
            finally:
                self._database.rollback()

    def require_writable(self) -> None:
        """Try a write and take it back. SQLite settles on read-only when it opens a file, so it is opened again."""
        if not self._path.is_file():
            raise _missing(self._path)
        earlier = self._database
        self._connect()
        earlier.close()
        with self._as_user_error():
            try:
                self._database.executescript(f"BEGIN IMMEDIATE; PRAGMA user_version = {self._format};")
            finally:
                self._database.rollback()

    def copy_to(self, path: Path) -> None:
        """Write a consistent copy of the chain, even while another process is adding to it."""
        path.touch(mode=0o600)
        with self._as_user_error(), closing(sqlite3.connect(path)) as copy:
            self._database.backup(copy)

    def close(self) -> None:
        """Close the database."""
        self._database.close()

    def _altered(self, number: int) -> UserError:
        return UserError(f"The ledger {self._path} has been altered at entry {number}. This node will release nothing.")

    @contextmanager
    def _as_user_error(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise UserError(f"The ledger {self._path} cannot be used: {error}.") from None


def _missing(path: Path) -> UserError:
    return UserError(f"The ledger {path} is missing. Without it this node cannot know what it has spent.")
