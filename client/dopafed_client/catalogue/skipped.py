"""The records that a study could not use at this hospital. Only the operator is told of them.

Some are skipped at approval. The ledger keeps their counts for good, and a file keeps the details, which have paths and
ids, while the study is open. Others fail later, while the worker reads them or computes on them, and are only counted.
"""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Literal

from dopafed_client.boundary.entries import Approval, SkipReason
from dopafed_client.boundary.faults import Problem
from dopafed_client.boundary.pseudonyms import pseudonym
from dopafed_client.catalogue.selection import Selection, Skipped
from dopafed_client.home.folder import PROBLEMS, SKIPPED, NodeFolder
from dopafed_common.display import harmless
from dopafed_common.errors import MAX_LISTED, UserError, by_cause, summary
from dopafed_common.schema import Document
from dopafed_common.storage import read_document, write_whole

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
    """Store which images a study skips, and why."""
    _write(home, digest, _Details(skipped=selection.skipped, notes=selection.notes))


def forget_skipped(home: NodeFolder, digest: str, excluded: Set[str]) -> None:
    """Drop the details about the patients who have these pseudonyms."""
    key, details = home.patient_key(), _read(home, digest)
    kept = [one for one in details.skipped if not one.patient or pseudonym(key, one.patient) not in excluded]
    _write(home, digest, details.model_copy(update={"skipped": kept}))


def skipped_of(home: NodeFolder, approval: Approval) -> list[str]:
    """Say what a study uses and skips, with the details that are still kept. Those name files."""
    details = _read(home, approval.digest)
    return skipped_in_words(approval, details.skipped, details.notes)


def skipped_in_words(approval: Approval, skipped: Sequence[Skipped] = (), notes: Sequence[str] = ()) -> list[str]:
    """Say what an approved study uses and skips. Nothing is known of a study that is older than the catalogue."""
    if approval.examples is None:
        return []
    return _in_words(approval.examples, approval.skipped, skipped, notes)


def selection_in_words(selection: Selection) -> list[str]:
    """Say what a study would use and skip, before it is approved."""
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


class _Counts(Document):
    format: Literal[1] = 1
    counts: dict[Problem, int]


def keep_problems(home: NodeFolder, digest: str, counts: Counter[Problem]) -> None:
    """Store how many problems of each kind the worker has met in a study."""
    with suppress(OSError):  # The log has them too.
        write_whole(home.stored_path(PROBLEMS, digest), _Counts(counts=dict(counts)).encoded(), private=True)


def kept_problems(home: NodeFolder, digest: str) -> Counter[Problem]:
    """Return the stored counts of a study's problems, which are empty if there are none or they are damaged."""
    try:
        return Counter(read_document(_Counts, home.stored_path(PROBLEMS, digest)).counts)
    except UserError:
        return Counter()


def problems_of(home: NodeFolder, approval: Approval) -> list[str]:
    """Return a sentence for each kind of problem that a study has met since its approval."""
    counts = +kept_problems(home, approval.digest)  # The plus drops the counts that are zero.
    study, name = approval.study, approval.dataset
    words: dict[Problem, str] = {
        "image": f"{study} could not read {{:,}} of its approved examples, which does not lower its charge. "
        f"If files were renamed or have been put back, run `dopafed node update {name}` and restart the node.",
        "vector": f"In {study}, {{:,}} of the patients' vectors could not be computed, and counted as zero.",
        "teacher": f"In {study}, {{:,}} of the teachers could not be trained, and abstained.",
    }
    return [f"{words[problem].format(count)} The node's log has the causes." for problem, count in counts.items()]
