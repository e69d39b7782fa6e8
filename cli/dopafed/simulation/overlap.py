"""Whether a simulated validation scores files that the model was trained on."""

import csv
from collections.abc import Iterable
from pathlib import Path

from dopafed.simulation.setup import SHARE, WORKSPACE, SharedData, hospital_home
from dopafed_common.data.files import content_hash
from dopafed_common.data.limits import ImageError
from dopafed_common.data.sources import files_of
from dopafed_common.reports.folder import read_study
from dopafed_common.reports.result import Result


def with_overlap(result: Result, shared: SharedData) -> Result:
    """Return the result with what the data says of who trained the model, in place of what the hospitals' names say."""
    if not (result.validation and shared.plan.validates):
        return result
    trained = _training_hashes(Path(shared.plan.validates))
    groups = {**shared.shares, "": shared.listing.split("test")}
    counts: dict[str, int] = {}
    if trained:
        for name, records in groups.items():
            hashes = _hashes(path for record in records for path in files_of(record.path))
            counts[name] = sum(one in trained for one in hashes if one)
    found = sum(counts.values())
    # Finding none proves nothing if some of the training files are gone, or if the model goes back further.
    is_known = found or (trained and None not in trained and not result.validation.has_earlier_studies)
    validation = result.validation.model_copy(update={"trained_at": [one for one in shared.shares if counts.get(one)]})
    return result.model_copy(update={"validation": validation, "shared_files": found if is_known else None})


def _training_hashes(run: Path) -> set[str | None]:
    """Return the hashes of the files that a simulated run gave its hospitals, with None for any that are gone."""
    terms = read_study(run).terms
    if terms.validation:
        return set()
    paths: list[Path] = []
    for name in terms.hospitals:
        try:
            with (hospital_home(run / WORKSPACE, name) / SHARE).open(newline="", encoding="utf-8") as file:
                paths += [Path(row["file"]) for row in csv.DictReader(file)]
        except (OSError, KeyError, ValueError, csv.Error):
            return set()
    return set(_hashes(paths))


def _hashes(paths: Iterable[Path]) -> list[str | None]:
    found: list[str | None] = []
    for path in paths:
        try:
            found.append(content_hash(path))
        except ImageError:
            found.append(None)
    return found
