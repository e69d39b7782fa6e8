"""Features by image content, so that each image is embedded once."""

import sqlite3
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from dopafed_common.errors import UserError
from dopafed_common.storage import private_folder

# Raise this when decoding, resizing or pooling changes. Older files are then left alone and not read.
_FORMAT = 2


class FeatureCache:
    """Features of one kind: a backbone, an image size and the layers. Several processes may share it."""

    def __init__(self, folder: Path, kind: str) -> None:
        path = private_folder(folder) / f"features-{_FORMAT}-{kind}.sqlite"
        if not path.exists():
            path.touch(mode=0o600)
        self._database = sqlite3.connect(path, timeout=120)
        try:
            with FileLock(path.with_suffix(".lock")):  # SQLite does not wait its turn to change the journal mode.
                self._database.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                    "CREATE TABLE IF NOT EXISTS features (content TEXT PRIMARY KEY, vector BLOB NOT NULL);"
                )
        except sqlite3.DatabaseError as error:
            raise UserError(f"The feature cache {path} cannot be used ({error}). It is safe to delete.") from None

    def get(self, content_hash: str) -> NDArray[np.float32] | None:
        row = self._database.execute("SELECT vector FROM features WHERE content = ?", (content_hash,)).fetchone()
        return None if row is None else np.frombuffer(row[0], dtype="<f4")

    def put(self, features: dict[str, NDArray[np.float32]]) -> None:
        rows = [(content, vector.astype("<f4").tobytes()) for content, vector in features.items()]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)

    def close(self) -> None:
        self._database.close()
