"""Upgrades of a node's ledger, of its export, and of its record of who was in a dataset.

Stored entries are never rewritten, so they are upgraded whenever they are read.

Up to ledger format 2 there was no catalogue. A node kept every study's list of files for good, and the keyed hashes of
a dataset's ids in a census. Together they give the dataset's index of patients, and each study's participants.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

FORMAT = 3
"""The version of ledger.sqlite. An older ledger takes it with its next entry, and earlier releases then refuse it."""
EXPORT_FORMAT = 2

# Export 1 worked these out for groups of datasets with a patient in common, which also bounded what a restore forgot.
_OF_SHARED_CAPS = ("epsilon_left", "delta_left", "share_spent", "further_studies", "rule")


def upgraded_entry(entry: Any) -> Any:
    """Return an entry of a ledger of any format as one of today's."""
    match entry:
        case {"kind": "approval"}:
            return {"version": 0} | entry
        case {"kind": "overlap", "dataset": dataset, "other": other}:
            return {"kind": "retired", "words": f"Found patient ids that {dataset} and {other} have in common."}
    return entry


def upgraded_export(export: dict[str, Any]) -> dict[str, Any]:
    """Return an exported ledger without the totals that no longer follow from its entries."""
    kinds = {json.loads(entry["body"])["kind"] for entry in export["entries"]}
    if export["format"] == EXPORT_FORMAT or kinds & {"version", "upgrade", "lost"}:  # No earlier release wrote those.
        return export
    datasets, is_restored = [], "restored" in kinds
    for dataset in export["datasets"]:
        dropped = {"shares_cap_with", *(_OF_SHARED_CAPS if is_restored or dataset.get("shares_cap_with") else ())}
        datasets.append({key: value for key, value in dataset.items() if key not in dropped})
    return export | {"format": EXPORT_FORMAT, "datasets": datasets}


CENSUS_FOLDER = "patient-hashes"

File = Mapping[str, Any]
"""One entry of a list of files."""


def census_name(dataset: str) -> str:
    """Return the name of a dataset's file in CENSUS_FOLDER."""
    return f"{dataset.encode().hex()}.json"


def upgraded_patients(
    census: Mapping[str, Any],
    file_lists: Mapping[str, Sequence[File]],
    unit: str,
    pseudonym: Callable[[str], str],
    image_hash: Callable[[str], str],
) -> tuple[dict[str, Any], dict[str, dict[str, tuple[int, int]]]]:
    """Return the fields of the dataset's index, and by each study's digest the uses of its participants."""
    images: dict[str, set[str]] = {patient: set() for patient in census.get("patients", ())}
    capped = set(images) if unit == "patient" else set()
    units: dict[str, set[str]] = defaultdict(set)
    participants: dict[str, dict[str, tuple[int, int]]] = {}
    for digest, files in file_lists.items():
        uses = participants[digest] = {}
        for file in files:
            patient = [pseudonym(file["patient"])] if file["patient"] else []
            # A list of format 1 knows an image only by the hash of its file.
            parts = [pixels for _, _, pixels in file.get("parts", ())] or [file.get("pixels") or file["sha256"]]
            if unit == "patient" and patient:
                owners = {patient[0]: parts}
            elif unit == "exam":
                owners = {image_hash(file.get("pixels") or file["sha256"]): parts}
            else:
                owners = {image_hash(part): [part] for part in parts}
            for owner, own in owners.items():
                images.setdefault(owner, set()).update(map(image_hash, own))
                capped.add(owner)
            for key in set(patient) - owners.keys():
                units[key].update(owners)
            for key in {*patient, *owners}:
                images.setdefault(key, set())
                training, held_out = uses.get(key, (0, 0))
                uses[key] = (training, held_out + 1) if file.get("held_out") else (training + 1, held_out)
    members = {key: (0, 0, key in capped, tuple(sorted(own)), tuple(sorted(units[key]))) for key, own in images.items()}
    return {"members": members, "accepted": list(census.get("accepted", ()))}, participants
