"""The files that an approval covers, frozen with their content, labels and patients."""

import hashlib
import logging
from collections import defaultdict
from pathlib import Path
from typing import Literal

from dopafed_common.data.images import ImageError, check_header, read_file
from dopafed_common.data.listing import Listing, class_indices
from dopafed_common.errors import UserError, listed
from dopafed_common.privacy.integers import MOST_PATIENTS
from dopafed_common.schema import Document, Hex32
from dopafed_common.study.frozen import Terms

log = logging.getLogger(__name__)


class FrozenFile(Document):
    path: str
    sha256: Hex32
    label: int
    patient: str | None


class FileList(Document):
    format: Literal[1] = 1
    files: list[FrozenFile]

    def groups(self, unit: str) -> list[list[int]]:
        """The places of each protected unit's files."""
        groups: dict[str | int | None, list[int]] = defaultdict(list)
        for place, file in enumerate(self.files):
            groups[file.patient if unit == "patient" else place].append(place)
        return list(groups.values())


def freeze_files(listing: Listing, terms: Terms) -> FileList:
    if terms.privacy.unit == "patient" and not listing.has_patients:
        raise UserError(
            f"The study protects by patient, but {listing.source} has no patient ids. Add a 'patient' column to it."
        )
    records = listing.split("train")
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
            files.append(FrozenFile(path=str(record.path), sha256=sha256, label=label, patient=record.patient))
    if problems:
        raise listed("Mend these files, or take them out of the dataset:", problems)
    frozen = FileList(files=files)
    groups = frozen.groups(terms.privacy.unit)
    if len(groups) > MOST_PATIENTS:
        raise UserError(f"One hospital can bring at most {MOST_PATIENTS:,} {terms.privacy.unit}s to a study.")
    _report_duplicates(frozen, groups, terms.privacy.unit)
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
