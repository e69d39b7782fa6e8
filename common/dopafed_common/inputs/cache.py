"""Features on disk, so that each instance is embedded once.

Each backbone, image size, choice of layers, runtime and kind of cluster has an SQLite file. A key names the content
that an entry was made from. The key of a patient's entry also has an owner tag for its file, by which it is erased when
the patient leaves. Whatever is damaged is computed again.
"""

import hashlib
import logging
import os
import re
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from dopafed_common.storage import private_folder

log = logging.getLogger(__name__)

# Raise this when decoding, resizing, embedding or pooling changes. The files of earlier formats are then deleted.
_FORMAT = 3
# Python's sqlite3 raises the last two for a damaged table name and a damaged length.
_FAULTS = (sqlite3.Error, OSError, UnicodeDecodeError, MemoryError)
_NO_DAMAGE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_PRIMARY_CODE = 0xFF
"""Python gives SQLite's extended code, such as BUSY_RECOVERY, whose last byte is the primary one."""
_OWNER_TAG = re.compile(r" ([0-9a-f]{32})\b")


def owner_tag(path: Path | str) -> str:
    """Return the tag that the key of a patient's entry has for its file, after a space."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def keep_only(folder: Path, is_kept: Callable[[str], bool], is_in_use: Callable[[str], bool]) -> None:
    """Erase the features of each file and each backbone that is not kept, by its owner tag or by its hash's start.

    A cache that cannot be edited is deleted whole.
    """
    for path in folder.glob("features-*.sqlite"):
        _, version, backbone, *_ = *path.stem.split("-"), ""
        if version != str(_FORMAT) or not is_in_use(backbone) or not _erased(path, is_kept):
            _delete(path)


def _erased(path: Path, is_kept: Callable[[str], bool]) -> bool:
    try:
        with closing(sqlite3.connect(path, timeout=120)) as database:
            database.execute("PRAGMA secure_delete = ON")
            others = []
            for row in database.execute("SELECT key FROM features"):
                tag = _OWNER_TAG.search(str(row[0]))
                if tag and not is_kept(tag[1]):
                    others.append(row)
            if others:
                with database:
                    database.executemany("DELETE FROM features WHERE key = ?", others)
                database.execute("VACUUM")  # Pages that SQLite rearranged earlier may hold copies.
            return not database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    except _FAULTS:
        return False


def _delete(path: Path) -> None:
    for ending in ("", "-wal", "-shm"):
        Path(f"{path}{ending}").unlink(missing_ok=True)


class FeatureCache:
    """Features of one kind, such as one backbone's at one size. Several threads and processes may share it."""

    def __init__(self, folder: Path, kind: str) -> None:
        self._path = private_folder(folder) / f"features-{_FORMAT}-{kind}.sqlite"
        self._lock = FileLock(self._path.with_suffix(".lock"))
        self._database: sqlite3.Connection | None = None
        self.has_failed = self._was_replaced = False
        self._turn = threading.RLock()
        for earlier in range(1, _FORMAT):
            for path in folder.glob(f"features-{earlier}-*"):
                path.unlink(missing_ok=True)
        with self._replacing_if_damaged():
            self._open()

    def get(self, key: str) -> NDArray[np.float32] | None:
        """Return the flat vector under a key, or None if it is missing or damaged."""
        with self._turn, self._replacing_if_damaged():
            query = "SELECT vector, checksum FROM features WHERE key = ?"
            row = self._database and self._database.execute(query, (key,)).fetchone()
            if row and isinstance(row[0], bytes) and row[1] == _checksum(key, row[0]):
                return np.frombuffer(row[0], dtype="<f4")
        return None

    def put(self, features: Mapping[str, NDArray[np.float32]]) -> None:
        """Store some arrays by their keys, in one transaction."""
        vectors = {key: vector.astype("<f4").tobytes() for key, vector in features.items()}
        rows = [(key, _checksum(key, vector), vector) for key, vector in vectors.items()]
        with self._turn, self._replacing_if_damaged():
            if self._database:
                with self._database:
                    self._database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        with self._turn:
            if self._database:
                self._database.close()
            self._database = None

    def _open(self) -> None:
        with self._lock:  # SQLite does not wait its turn to change the journal mode.
            if not self._path.exists():
                self._path.touch(mode=0o600)
            self._database = sqlite3.connect(self._path, timeout=120, check_same_thread=False)
            self._database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; CREATE TABLE IF NOT EXISTS features "
                "(key TEXT PRIMARY KEY, checksum INTEGER NOT NULL, vector BLOB NOT NULL);"
            )

    @contextmanager
    def _replacing_if_damaged(self) -> Iterator[None]:
        """Replace the cache after one fault, and do without it after a second. It only saves time, so work goes on."""
        try:
            yield
        except _FAULTS as error:
            log.warning("The feature cache %s cannot be used (%s), so features are computed again.", self._path, error)
            self.has_failed = True
            self.close()
            if not self._was_replaced and getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE not in _NO_DAMAGE:
                self._was_replaced = True
                with self._replacing_if_damaged(), self._lock:
                    _delete(self._path)
                    self._open()


def _checksum(key: str, vector: bytes) -> int:
    """Return an entry's checksum. It covers the key, since a damaged index could lead to another image's entry."""
    return zlib.crc32(vector, zlib.crc32(key.encode()))
