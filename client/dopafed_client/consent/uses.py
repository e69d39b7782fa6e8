"""`node lookup`: which studies used a patient."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dopafed_client.boundary.chain import Link
from dopafed_client.boundary.entries import Entry, Exclusion, Release, Restored, Version
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import pseudonym
from dopafed_client.boundary.standing import Account
from dopafed_client.catalogue.patients import read_index, read_participants, upgrade_home
from dopafed_client.consent.patient_ids import match_ids, suggestion
from dopafed_client.consent.statement import study_label
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.purge import locked
from dopafed_client.home.register import Excluded, Use, read_register
from dopafed_common.data.identity import normalised
from dopafed_common.errors import UserError
from dopafed_common.stages.table import STAGES


@dataclass(frozen=True)
class Patients:
    """The patients whom the operator has named."""

    key: bytes
    ids: dict[str, str]
    """Their ids, by pseudonym."""
    datasets: list[str]
    """The datasets in which the ids mean these patients."""

    @classmethod
    def of(cls, home: NodeHome, ledger: Ledger, ids: Sequence[str], dataset: str | None) -> "Patients":
        """Check the ids. `dataset` says in whose numbering they are, if the node has several numberings."""
        caps, key = ledger.caps(), home.patient_key()
        if not ids:
            raise UserError("Name at least one patient, by the id that the dataset has for them.")
        blank = [patient for patient in ids if not normalised(patient)]
        if blank:
            raise UserError(f"{blank[0]!r} is no patient id, since it has no letter or digit.")
        if dataset is None and any(caps.other_numberings.values()):
            raise UserError(
                "This node's datasets number their patients in different ways. Say with --dataset whose ids these "
                f"are: {', '.join(caps.datasets)}."
            )
        if dataset is not None and dataset not in caps.datasets:
            raise UserError(f"Choose one of this node's datasets with --dataset: {', '.join(caps.datasets)}.")
        apart = caps.other_numberings[dataset] if dataset else set()
        datasets = [name for name in caps.datasets if name not in apart]
        return cls(key, {pseudonym(key, one): one for one in ids}, datasets)


@dataclass(frozen=True)
class StudyUse:
    """What one study has used of a patient."""

    account: Account
    use: Use
    releases: int
    """How many releases came from stages that read the patient, before the patient was excluded."""


@dataclass(frozen=True)
class History:
    """All that the node knows of one patient's use."""

    patient: str
    datasets: list[str]
    """The datasets that had the id when they were last read. An excluded patient is in none."""
    excluded_at: str | None
    studies: list[StudyUse]
    gaps: list[str]
    """The reasons why the patient may have been in further studies."""
    possibly_meant: list[str]
    """If no dataset has had the id, the known ids for which it may be a slip."""


def histories(home: NodeHome, ids: Sequence[str], dataset: str | None = None) -> list[History]:
    """Return the history of each of these patients."""
    with locked(home) as ledger:
        patients = Patients.of(home, ledger, ids, dataset)
        upgrade_home(home, ledger)
        caps, entries = ledger.caps(), ledger.entries()
        register = read_register(home, ledger.exclusions())
        members = {name: read_index(home, ledger, name).members for name in patients.datasets}
        accounts = {
            digest: account for digest, account in ledger.accounts().items() if account.approval.dataset in members
        }
        known = {one.pseudonym for one in register.patients if one.pictures}.union(*members.values())
        matches = match_ids(ids, lambda patient: pseudonym(patients.key, patient) in known)
        patients = Patients.of(home, ledger, matches.ids, dataset)
        participants = {digest: read_participants(home, ledger, digest) for digest in accounts}
        gaps = list(_gaps(ledger, entries, accounts))
    released: dict[str, Counter[tuple[bool, int]]] = defaultdict(Counter)
    for _, entry in entries:
        if isinstance(entry, Release):
            released[entry.digest][STAGES[entry.stage].reads_held_out, entry.exclusions] += 1
    times = [link.time for link, entry in entries if isinstance(entry, Exclusion)]

    def history(key: str, patient: str) -> History:
        records, studies = [one for one in register.patients if one.pseudonym == key], []
        for digest, account in accounts.items():
            own = [one for one in records if one.holds_for(account.approval.dataset, caps)]
            found = _use_in(account, participants[digest].get(key, (0, 0)), own, released[digest])
            if found.use.training or found.use.held_out:
                studies.append(found)
        excluded_at = next((times[one.exclusion - 1] for one in records if one.holds_for(dataset, caps)), None)
        current = [
            name for name, own in members.items() if key in own and own[key].last_version == caps.version_of(name)
        ]
        meant = matches.unknown.get(patient, [])
        return History(patient, [] if excluded_at else current, excluded_at, studies, gaps, meant)

    return [history(key, patient) for key, patient in patients.ids.items()]


def _use_in(
    account: Account, examples: tuple[int, int], exclusions: list[Excluded], released: Counter[tuple[bool, int]]
) -> StudyUse:
    """Return what a study has used of a patient, given their training and held-out examples and their exclusions.

    `released` counts the study's releases by whether they read held-out patients, and by the exclusions they obeyed.
    """
    digest = account.approval.digest
    recorded = (one.studies[digest] for one in exclusions if digest in one.studies)
    use = next(recorded, Use(training=examples[0], held_out=examples[1]))
    until = min((one.exclusion for one in exclusions), default=math.inf)
    releases = 0
    for (reads_held_out, obeyed), count in released.items():
        is_read = use.held_out if reads_held_out else use.training
        if is_read and obeyed < until:
            releases += count
    return StudyUse(account, use, releases)


def _gaps(ledger: Ledger, entries: Sequence[tuple[Link, Entry]], accounts: Mapping[str, Account]) -> Iterator[str]:
    if any(isinstance(entry, Restored) for _, entry in entries):
        yield "The node was restored from a backup, and has forgotten any study or release since."
    if any(exclusion.anew for exclusion in ledger.exclusions()):
        yield "The register was lost once, and with it the dates of earlier exclusions."
    with_ids = {(one.dataset, one.number) for _, one in entries if isinstance(one, Version) and one.layout.has_patients}
    for digest, account in accounts.items():
        approval, study = account.approval, f"Study {study_label(account.approval.study, digest)}"
        if account.is_lost:
            yield f"{study} has lost the list of its patients."
        elif approval.privacy.unit != "patient" and (approval.dataset, approval.version) not in with_ids:
            yield f"{study} may have examples with no id, which may be theirs."


def history_in_words(history: History) -> list[str]:
    """Return a heading, and a line for each study."""
    if history.excluded_at:
        heading = f"is excluded since {history.excluded_at}."
    elif history.datasets:
        heading = f"is in {' and '.join(history.datasets)}."
    else:
        heading = "was in no dataset when those were last read."
    heading = f"Patient {history.patient!r} {heading} {suggestion(history.possibly_meant)}".rstrip()
    studies = [_study(use) for use in history.studies] or ["The node knows of no study with this id."]
    return [heading, *studies, *history.gaps]


def _study(found: StudyUse) -> str:
    approval, use = found.account.approval, found.use
    parts = [
        f"{count:,} {role}" for count, role in ((use.training, "to learn from"), (use.held_out, "for scores")) if count
    ]
    if found.releases:
        outcome = f"They could be in {found.releases:,} release{'s' * (found.releases > 1)}, which cannot be recalled."
    else:
        outcome = "No release has used them."
    return (
        f"Study {study_label(approval.study, approval.digest)} on {approval.dataset}, {found.account.state}. "
        f"Examples: {' and '.join(parts)}. {outcome}"
    )
