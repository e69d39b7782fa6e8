"""Reading a dataset's labels, in whichever form they come, into `FoundRows`.

`table` reads a label file through `sheets`, finds the role of its `columns`, and follows each row's `references` to
files. `layouts` has the folders that describe themselves, `nnunet` and `bids`. `folders` reads class folders and
MedMNIST files, and `cases` finds the channels of a case by their names. `patients` then gives the rows their ids.
`guesses`, `exams` and `unused` say what may have been misread.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dopafed_common.data.headers import Headers
from dopafed_common.data.records import Layout, Mask, Row


@dataclass
class Scans:
    """What a folder's layout says of its files, whatever the task."""

    words: str
    """A sentence that tells the operator which layout was found."""
    rows: list[Row] = field(default_factory=list)
    """The scans. Each has its channels, and its case as its `folder`."""
    unlabelled: list[Row] = field(default_factory=list)
    """Further scans, which are only there to be predicted."""
    cases: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    """The scans by each name that a label file may use for them together."""
    masks: dict[Path, tuple[Mask, ...]] = field(default_factory=dict)
    unfit_masks: dict[Path, str] = field(default_factory=dict)
    """Why some scans' masks cannot be used, in words that follow the scan's name."""
    mask_problems: list[str] = field(default_factory=list)
    """Problems that only a segmentation has."""
    origin: str | None = None
    """Where the scans come from, if the layout has a choice. This and the next two are for `Layout.origins`."""
    mask_origin: str | None = None
    patient_origin: str | None = None
    participants: Path | None = None
    """The layout's own label file, which has a row for each patient."""
    problems: list[str] = field(default_factory=list)
    left_out: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))


@dataclass
class FoundRows:
    """What each form of dataset gives, before its patients and labels are worked out. Later checks add to its lists."""

    source: Path
    rows: list[Row]
    layout: Layout
    problems: list[str]
    notes: list[str] = field(default_factory=list)
    patient_origin: str | None = None
    """Where the rows' ids come from, if they have any yet."""
    mangled_ids: Mapping[Path, str] = field(default_factory=dict)
    """What a spreadsheet has made of some files' ids."""
    cautions: list[str] = field(default_factory=list)
    ambiguities: list[str] = field(default_factory=list)
    """Choices about the whole dataset that a few records tip, each with the option that settles it."""
    id_columns: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """The unused columns that are named like a patient id, each with its cells by line."""
    left_out: Mapping[str, list[Path]] = field(default_factory=dict)
    labels_exams: bool = False
    """Whether a row names several files at once."""
    incomplete: Collection[tuple[str | None, str]] = ()
    """The exams of rows whose file is missing, each after its patient if a column names that."""
    header: Headers = field(default_factory=Headers)
    scans: Scans | None = None
    """What the folder's layout says, if it has one."""

    @property
    def root(self) -> Path:
        """The dataset's folder."""
        return self.source if self.source.is_dir() else self.source.parent
