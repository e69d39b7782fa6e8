"""The folder that `data pull` fills.

    labels.csv                        a row for each series of images that the table asks for
    images/STUDY/SERIES/INSTANCE.dcm  by their UIDs
    images/STUDY/.named.json          the keys and the patient ids by which any table has named that study
    .pulled.json                      shows that the folder is ours, and that nobody has edited labels.csv
    .arriving/                        the series that is on its way
    .gone/                            series that the PACS no longer lists

A series takes its place in one step, once it is whole. So whatever is under images/ can be used, however a pull ended.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import Field
from pydicom import Dataset

from dopafed_client.pacs.archive import is_uid
from dopafed_common.data.files import is_clutter
from dopafed_common.data.labels.sheets import read_rows
from dopafed_common.data.listing import LABEL_FILE
from dopafed_common.errors import UserError
from dopafed_common.schema import Document, Hex32
from dopafed_common.storage import private_folder, read_document, sole_use, sweep, write_whole, writing_whole

_IMAGES, _NOTES, _ARRIVING, _GONE = "images", ".pulled.json", ".arriving", ".gone"
_NAMED = ".named.json"
_NO_ROWS = b"file,patient,label\r\n"


class _Notes(Document):
    format: Literal[1] = 1
    labels: list[Hex32]
    """The hashes of the last two label files. A pull may stop between writing these notes and writing the file."""
    has_node: bool
    """Whether a pull has obeyed a node's exclusions, which every later one must do too."""


class Named(Document):
    """How the tables have named one study. It is written before anything of the study is fetched."""

    format: Literal[1] = 1
    keys: list[str] = Field(default=[])
    patients: list[str] = Field(default=[])


class Mirror:
    """That folder, for one pull."""

    def __init__(self, folder: Path, has_node: bool) -> None:
        self.folder = folder
        self._has_node = has_node
        self.label_file = folder / LABEL_FILE

    def listed(self) -> dict[str, list[tuple[str, str, str]]]:
        """Return by each key what the label file has for it: a series' folder, its patient and its study."""
        found: dict[str, dict[tuple[str, str, str], None]] = {}
        for _, (folder, patient, *_) in list(read_rows(self.label_file, lambda row: row[:1] == ["file"], None))[1:]:
            study = folder.split("/")[1]
            for key in self.named(study).keys:
                found.setdefault(key, {})[folder.rstrip("/"), patient, study] = None
        return {key: list(series) for key, series in found.items()}

    def named(self, study: str) -> Named:
        """Return how the tables have named a study."""
        path = self.place(study) / _NAMED
        return read_document(Named, path, "Remove its folder, and pull again.") if path.exists() else Named()

    def note(self, study: str, key: str, *patients: str) -> None:
        """Record that a row names a study, and whose it is."""
        before = self.named(study)
        now = Named(keys=sorted({*before.keys, key}), patients=sorted({*before.patients, *patients} - {""}))
        if now != before:
            write_whole(self.place(study) / _NAMED, now.encoded(), private=True)

    def write_labels(self, content: bytes) -> None:
        """Replace the label file."""
        contents = [content, *([self.label_file.read_bytes()] if self.label_file.exists() else [])]
        notes = _Notes(labels=[hashlib.sha256(one).hexdigest() for one in contents], has_node=self._has_node)
        write_whole(self.folder / _NOTES, notes.encoded())
        write_whole(self.label_file, content, private=True)

    def place(self, study: str, series: str = "") -> Path:
        """Return the folder of a study, or of one of its series."""
        assert is_uid(study)
        assert is_uid(series) or not series
        return self.folder / _IMAGES / study / series

    def instances(self, study: str, series: str) -> set[str]:
        """Return the UIDs of a series' instances that are here."""
        return {path.stem for path in self.place(study, series).glob("*.dcm")}

    @contextmanager
    def receiving(self, study: str, series: str) -> Iterator[Callable[[str, Dataset], None]]:
        """Give a function that keeps an instance under its UID. The series is in place if the block ends well."""
        arriving, place = self.folder / _ARRIVING, self.place(study, series)

        def keep(uid: str, instance: Dataset) -> None:
            with writing_whole(arriving / "new" / f"{uid}.dcm", private=True) as file:
                instance.save_as(file, enforce_file_format=True)

        try:
            yield keep
            place.parent.mkdir(parents=True, exist_ok=True)
            if place.exists():
                for path in place.glob("*.dcm"):  # An approval has the hashes of the files that were here already.
                    if (arriving / "new" / path.name).exists():
                        shutil.copyfile(path, arriving / "new" / path.name)
                place.rename(arriving / "old")
            (arriving / "new").rename(place)
        finally:
            shutil.rmtree(arriving, ignore_errors=True)

    def set_aside_others(self, study: str, series: set[str]) -> int:
        """Move a study's other series out of the dataset, and return how many. A mask is used wherever it lies."""
        others = [path for path in self.place(study).glob("*/") if path.name not in series]
        for path in others:
            shutil.rmtree(self.folder / _GONE / study / path.name, ignore_errors=True)
            os.renames(path, self.folder / _GONE / study / path.name)
        return len(others)

    def studies(self) -> set[str]:
        """Return the studies of which the folder has anything."""
        return {path.name for path in (self.folder / _IMAGES).glob("*/") if is_uid(path.name)}

    def delete(self, study: str) -> None:
        """Delete all that the folder has of a study."""
        for place in (self.folder / _GONE / study, *self.place(study).glob("*/"), self.place(study)):
            if place.exists():  # Whose it was goes last, so that an interrupted deletion is taken up again.
                shutil.rmtree(place)


@contextmanager
def opened_mirror(folder: Path, has_node: bool) -> Iterator[Mirror]:
    """Take a folder that is new, empty or from an earlier pull, for the length of the block."""
    notes, mirror = folder / _NOTES, Mirror(folder, has_node)
    if folder.exists() and not notes.exists() and not all(map(is_clutter, os.listdir(folder))):
        raise UserError(f"{folder} has files that were not pulled into it. Choose another --out.")
    with sole_use(private_folder(folder) / ".lock", f"Another pull is already filling {folder}."):
        shutil.rmtree(folder / _ARRIVING, ignore_errors=True)
        fix = f"Put it back, or move {_IMAGES} into a new folder after a first pull into that."
        before = read_document(_Notes, notes, fix) if notes.exists() else _Notes(labels=[], has_node=has_node)
        if before.has_node and not has_node:
            raise UserError(f"{folder} was filled for a node, whose excluded patients must stay out. Give its --home.")
        if mirror.label_file.exists():
            known = before.labels
            if hashlib.sha256(mirror.label_file.read_bytes()).hexdigest() not in known:
                raise UserError(
                    f"{mirror.label_file} has been edited, and a pull would overwrite that. Make the same changes in "
                    "your own table, move the edited file away, and pull again."
                )
        else:  # Without one, a folder's name would be taken for its images' class.
            mirror.write_labels(_NO_ROWS)
        sweep(folder)
        yield mirror
