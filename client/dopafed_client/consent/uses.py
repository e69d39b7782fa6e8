"""`node lookup`: which studies used a patient."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from dopafed_client.boundary.entries import Exclusion, Release, Restored
from dopafed_client.boundary.file_list import ApprovedFile, FileList
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import pseudonym
from dopafed_client.boundary.standing import Account
from dopafed_client.consent.census import counted_patients
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.register import Use, read_register
from dopafed_common.data.identity import normalised
from dopafed_common.errors import UserError
from dopafed_common.stages.table import STAGES


@dataclass(frozen=True)
class Patients:
    """Those whom the operator has named."""

    key: bytes
    ids: dict[str, str]
    """By pseudonym."""
    datasets: list[str]
    """Those in which the ids mean these patients."""

    @classmethod
    def of(cls, home: NodeHome, ledger: Ledger, ids: Sequence[str], dataset: str | None) -> "Patients":
        caps, key = ledger.caps(), home.patient_key()
        if not ids:
            raise UserError("Name at least one patient, by the id that the dataset has for them.")
        if blank := [patient for patient in ids if not normalised(patient)]:
            raise UserError(f"{blank[0]!r} is no patient id, since it has no letter or digit.")
        if dataset is None and any(caps.other_numberings.values()):
            raise UserError(
                "This node's datasets number their patients in different ways. Say with --dataset whose ids these "
                f"are: {', '.join(caps.datasets)}."
            )
        if dataset is not None and dataset not in caps.datasets:
            raise UserError(f"Choose one of this node's datasets with --dataset: {', '.join(caps.datasets)}.")
        apart = caps.other_numberings[dataset] if dataset else set()
        return cls(
            key, {pseudonym(key, one): one for one in ids}, [name for name in caps.datasets if name not in apart]
        )


@dataclass(frozen=True)
class StudyUse:
    account: Account
    use: Use
    releases: int
    """Those of the stages that read the patient, while the patient was not excluded."""


@dataclass(frozen=True)
class History:
    patient: str
    datasets: list[str]
    """Those that had the id when they were last read. An excluded patient is in none."""
    excluded_at: str | None
    studies: list[StudyUse]
    gaps: list[str]
    """Why there may have been more."""


def files_by_patient(files: FileList, key: bytes) -> dict[str | None, list[ApprovedFile]]:
    """By pseudonym."""
    found = defaultdict(list)
    for file in files.files:
        found[pseudonym(key, file.patient) if file.patient else None].append(file)
    return found


def use_of(files: Sequence[ApprovedFile]) -> Use:
    held_out = sum(file.held_out for file in files)
    return Use(training=len(files) - held_out, held_out=held_out)


def histories(home: NodeHome, ids: Sequence[str], dataset: str | None = None) -> list[History]:
    with home.approving, closing(home.ledger()) as ledger:
        patients, accounts = Patients.of(home, ledger, ids, dataset), ledger.accounts()
        entries, register = ledger.entries(), read_register(home, ledger.exclusions())
        counted = {name: counted_patients(home, name) for name in patients.datasets}
        released: dict[str, Counter[tuple[bool, int]]] = defaultdict(Counter)
        for _, entry in entries:
            if isinstance(entry, Release):
                released[entry.digest][STAGES[entry.stage].reads_held_out, entry.exclusions] += 1
        uses: dict[str, list[StudyUse]] = defaultdict(list)

        def add(patient: str, digest: str, use: Use, until: float) -> None:
            releases = sum(
                count
                for (held_out, exclusions), count in released[digest].items()
                if exclusions < until and (use.held_out if held_out else use.training)
            )
            if accounts[digest].approval.dataset in patients.datasets:
                uses[patient].append(StudyUse(accounts[digest], use, releases))

        times = [link.time for link, entry in entries if isinstance(entry, Exclusion)]
        excluded_at: dict[str, str] = {}
        for one in register.patients:
            if one.pseudonym in patients.ids:
                for digest, use in one.studies.items():
                    add(one.pseudonym, digest, use, one.exclusion)
                if one.holds_for(dataset, ledger.caps()):
                    excluded_at.setdefault(one.pseudonym, times[one.exclusion - 1])
        gaps = ["The node was restored from a backup, and has forgotten any study or release since."] * any(
            isinstance(entry, Restored) for _, entry in entries
        )
        if any(exclusion.anew for exclusion in ledger.exclusions()):
            gaps.append("The register was lost once, and with it the studies of those who were excluded before.")
        for digest, account in accounts.items():
            for patient, files in files_by_patient(home.file_list(account.approval), patients.key).items():
                if patient is None and account.approval.dataset in patients.datasets:
                    gaps.append(
                        f"Study {account.approval.study} ({digest[:12]}) has examples with no id, which may be theirs."
                    )
                if patient in patients.ids:
                    add(patient, digest, use_of(files), float("inf"))
    return [
        History(patient, [name for name in counted if one in counted[name]], excluded_at.get(one), uses[one], gaps)
        for one, patient in patients.ids.items()
    ]


def history_in_words(history: History) -> list[str]:
    """A heading, and a line for each study."""
    if history.excluded_at:
        heading = f"is excluded since {history.excluded_at}."
    elif history.datasets:
        heading = f"is in {' and '.join(history.datasets)}."
    else:
        heading = "was in no dataset when those were last read."
    return [
        f"Patient {history.patient!r} {heading}",
        *(map(_study, history.studies) if history.studies else [_NO_STUDY]),
        *history.gaps,
    ]


_NO_STUDY = "The node knows of no study with this id."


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
        f"Study {approval.study} ({approval.digest[:12]}) on {approval.dataset}, {found.account.state}. "
        f"Examples: {' and '.join(parts)}. {outcome}"
    )
