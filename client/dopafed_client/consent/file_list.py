"""The files that an approval covers, frozen with their content, labels and patients."""

import hashlib
import logging
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.data.chance import draw
from dopafed_common.data.images import ImageError, check_header, read_file
from dopafed_common.data.listing import Listing, class_indices
from dopafed_common.errors import UserError, listed
from dopafed_common.privacy.integers import MOST_PATIENTS
from dopafed_common.schema import Document, Hex32, unset
from dopafed_common.study.frozen import Terms

log = logging.getLogger(__name__)


class FrozenFile(Document):
    path: str
    sha256: Hex32
    label: int
    patient: str | None
    held_out: Annotated[bool, Field(exclude_if=unset)] = False


class FileList(Document):
    format: Literal[1] = 1
    files: list[FrozenFile]

    def part(self, *, held_out: bool) -> "FileList":
        return FileList(files=[file for file in self.files if file.held_out == held_out])

    def groups(self, unit: str) -> list[list[int]]:
        """The places of each protected unit's files."""
        groups: dict[str | int | None, list[int]] = defaultdict(list)
        for place, file in enumerate(self.files):
            groups[file.patient if unit == "patient" else place].append(place)
        return list(groups.values())


def freeze_files(listing: Listing, terms: Terms, key: bytes) -> FileList:
    if terms.privacy.unit == "patient" and not listing.has_patients:
        raise UserError(
            f"The study protects by patient, but {listing.source} has no patient ids. Add a 'patient' column to it."
        )
    records = listing.split("train") + (listing.split("test") if terms.evaluation and listing.has_splits else [])
    labels = class_indices(records, terms.classes, listing.source)
    files, problems = [], []
    for record, label in zip(records, labels, strict=True):
        try:
            content = read_file(record.path)
            check_header(content, str(record.path))
        except ImageError as error:
            problems.append(str(error))
        else:
            sha256 = hashlib.sha256(content).hexdigest()
            held_out = record.split == "test"
            if terms.evaluation and not listing.has_splits:
                held_out = draw(key, f"split {record.patient or sha256}") < terms.evaluation.held_out
            path, patient = str(record.path), record.patient
            files.append(FrozenFile(path=path, sha256=sha256, label=label, patient=patient, held_out=held_out))
    if problems:
        raise listed("Mend these files, or take them out of the dataset:", problems)
    frozen = FileList(files=files)
    groups = frozen.groups(terms.privacy.unit)
    if len(groups) > MOST_PATIENTS:
        raise UserError(f"One hospital can bring at most {MOST_PATIENTS:,} {terms.privacy.unit}s to a study.")
    _report_duplicates(frozen, groups, terms.privacy.unit)
    if terms.evaluation and not any(file.held_out for file in files):
        cause = "The data has no split 'test'" if listing.has_splits else "By chance, no patient is held out"
        log.warning("%s, so this hospital adds only noise to the study's scores.", cause)
    return frozen


def _report_duplicates(frozen: FileList, groups: list[list[int]], unit: str) -> None:
    # They are kept: dropping one would let one patient's records decide whether another's are used.
    holders: dict[str, dict[int, str]] = defaultdict(dict)
    for group, places in enumerate(groups):
        for place in places:
            holders[frozen.files[place].sha256][group] = frozen.files[place].path
    if shared := [list(paths.values()) for paths in holders.values() if len(paths) > 1]:
        log.warning(
            "Identical files count as different %ss, which protects them less: %s (%d such sets). They are all kept.",
            unit,
            " = ".join(Path(path).name for path in shared[0][:3]),
            len(shared),
        )
