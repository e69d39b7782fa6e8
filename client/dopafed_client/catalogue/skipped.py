"""What a study skipped at this hospital. The ledger keeps the counts, and this keeps the details while it is open."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Literal

from dopafed_client.boundary.entries import Approval, SkipReason
from dopafed_client.boundary.pseudonyms import pseudonym
from dopafed_client.catalogue.selection import Selection, Skipped
from dopafed_client.home.folder import SKIPPED, NodeFolder
from dopafed_common.errors import MAX_LISTED, UserError, by_cause, summary
from dopafed_common.schema import Document
from dopafed_common.storage import read_document, write_whole
from dopafed_common.terminal import harmless

_REASONS: dict[SkipReason, str] = {
    "label": "whose label does not fit",
    "series": "of other series",
    "no_id": "without a patient id",
    "excluded": "of excluded patients",
    "unreadable": "that cannot be read as the study asks, or have changed since the last update",
}


class _Details(Document):
    format: Literal[1] = 1
    skipped: list[Skipped]
    notes: list[str]


def keep_skipped(home: NodeFolder, digest: str, selection: Selection) -> None:
    _write(home, digest, _Details(skipped=selection.skipped, notes=selection.notes))


def forget_skipped(home: NodeFolder, digest: str, excluded: Set[str]) -> None:
    """Drop the details about the patients who have these pseudonyms."""
    key, details = home.patient_key(), _read(home, digest)
    kept = [one for one in details.skipped if not one.patient or pseudonym(key, one.patient) not in excluded]
    _write(home, digest, details.model_copy(update={"skipped": kept}))


def skipped_of(home: NodeFolder, approval: Approval) -> list[str]:
    """Say what a study uses and skips, with the details that are still kept."""
    details = _read(home, approval.digest)
    return skipped_in_words(approval, details.skipped, details.notes)


def skipped_in_words(approval: Approval, skipped: Sequence[Skipped], notes: Sequence[str]) -> list[str]:
    """A study that is older than the catalogue has nothing to say."""
    return [] if approval.examples is None else _in_words(approval.examples, approval.skipped, skipped, notes)


def selection_in_words(selection: Selection) -> list[str]:
    return _in_words(len(selection.files), selection.skipped_counts(), selection.skipped, selection.notes)


def _in_words(
    examples: int, images: Mapping[SkipReason, int], skipped: Sequence[Skipped], notes: Sequence[str]
) -> list[str]:
    """Return a summary, and then a line for each cause."""
    heading = f"The study selects {examples:,} example{'s' * (examples != 1)}"
    if not examples:
        heading += ", so this hospital sends only noise"
    counts = [f"{count:,} {_REASONS[reason]}" for reason, count in images.items()]
    if counts:
        heading += f". It skips these images: {'; '.join(counts)}"
    causes: Counter[str] = Counter()
    for one in skipped:
        if one.reason != "series":
            causes[one.words] += one.images
    grouped = Counter({summary(group, MAX_LISTED): sum(causes[one] for one in group) for group in by_cause(causes)})
    lines = [f"{words} ({count:,} image{'s' * (count != 1)})" for words, count in grouped.most_common()]
    return [f"{heading}.", *map(harmless, [*notes, *lines])]


def _read(home: NodeFolder, digest: str) -> _Details:
    with suppress(UserError):
        return read_document(_Details, home.stored_path(SKIPPED, digest))
    return _Details(skipped=[], notes=[])


def _write(home: NodeFolder, digest: str, details: _Details) -> None:
    write_whole(home.stored_path(SKIPPED, digest), details.model_dump_json().encode(), private=True)
