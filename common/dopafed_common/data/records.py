"""A dataset's examples with their labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dopafed_common.data.headers import Header
from dopafed_common.data.sources import Source, files_of

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "public": "public",
}
Details = tuple[tuple[str, str], ...]
"""The name of each column that a study may ask for, with an example's value in it."""


@dataclass(frozen=True, slots=True)
class Findings:
    """One image's labels in a multi-label dataset. What is not named is absent."""

    present: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()
    others_unknown: bool = False

    def __str__(self) -> str:
        names = [*self.present, *(f"{name}?" for name in self.unknown), *["?"] * self.others_unknown]
        return "|".join(names) or "no finding"


@dataclass(frozen=True, slots=True)
class Record:
    path: Source
    label: str | Findings
    """Empty only in the public split."""
    patient: str | None = None
    split: str | None = None
    extra: str | None = field(default=None, compare=False)
    """Its cell in the one further column that was asked for."""
    details: Details = field(default=(), compare=False)

    @property
    def names(self) -> tuple[str, ...]:
        """Its class, or its findings."""
        return self.label.present if isinstance(self.label, Findings) else (self.label,) * bool(self.label)


@dataclass(frozen=True, slots=True)
class Owner:
    """An image's file, and the id of its patient."""

    path: Path
    patient: str
    header: Header | None = None
    """The file's DICOM header, if it has been read already."""


@dataclass(frozen=True)
class Listing:
    source: Path
    records: list[Record]
    has_patients: bool
    has_splits: bool
    multi_label: bool = False
    columns: Sequence[str] = ()
    """The findings that have a column."""
    problems: Sequence[str] = ()
    faulty: Sequence[Path] = ()
    """Files that a problem keeps out of `records`."""
    unwanted: Sequence[Path] = ()
    """Files of other series than the study's."""
    left_out: Mapping[str, Sequence[Path]] = field(default_factory=dict)
    """By what they are called, the files that are no examples for any study, such as masks and localizers."""
    masks: Sequence[Path] = ()
    series: Mapping[str, int] = field(default_factory=dict)
    """By modality, body part and description, how many of the DICOM files that have been looked at are of each."""
    per: str = "image"
    """What each record is."""
    cautions: Sequence[str] = ()
    """What may have been misread, with the option that settles it. Only the data's owner can tell."""
    ignored: Sequence[Path] = ()
    """Files that an alias keeps out."""
    notes: Sequence[str] = ()
    """Where the labels and the patients were taken from."""
    owners: Sequence[Owner] = ()
    """Every image that has an id and is not public, whatever its label. No study's choices change this list."""

    @property
    def files(self) -> list[Path]:
        return [path for record in self.records for path in files_of(record.path)]

    @property
    def every_file(self) -> list[Path]:
        """Whatever its label and its series. No study's choices change which these are."""
        return [*self.files, *self.faulty, *self.ignored, *self.unwanted]

    def split(self, name: str) -> list[Record]:
        """The records of one split, or all of them if the data has no splits."""
        return [record for record in self.records if record.split in (name, None)]
