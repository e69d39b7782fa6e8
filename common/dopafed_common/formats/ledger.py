"""A node's ledger and its export. Stored entries are never rewritten, so they are upgraded whenever they are read."""

import json
from typing import Any

FORMAT = 3
"""Of ledger.sqlite. An older ledger takes this number with its next entry, and earlier releases then refuse it."""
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
