"""What a ledger records.

Each class with a `kind` is one kind of entry, which is stored as JSON and never rewritten. An entry leaves out the
optional keys that it does not use. No entry holds a patient's id or a hash of one: it names the files that do by their
hashes. An entry that a person can cause is a `Decision`.
"""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter
from pydantic_core import from_json

from dopafed_client.boundary.pacing import Capacity
from dopafed_common.data.identity import Kind
from dopafed_common.data.read_options import AS_FOUND, ReadOptions
from dopafed_common.data.records import Layout
from dopafed_common.formats.ledger import upgraded_entry
from dopafed_common.privacy.rules import RuleName
from dopafed_common.privacy.stage import Stage, Unit
from dopafed_common.schema import Document, Hex32, Name, Text, absent, unset
from dopafed_common.stages.table import StageName
from dopafed_common.study.plan import UNSTATED, About, Colluders, Quorum, Subject
from dopafed_common.study.terms import Privacy


class Decider(Document):
    """The person behind a decision."""

    by: Text
    """The person, as the console's login or the command's own word has them."""
    login: Text
    """How they reached the node: the console, or an account on its machine."""
    note: Annotated[Text | None, Field(exclude_if=absent)] = None

    @classmethod
    def of(cls, by: str, login: str, note: str | None) -> "Decider":
        """Return the decider with its words put on one line, or refuse words that are not printable."""
        values = {"by": " ".join(by.split()), "login": login, "note": " ".join((note or "").split()) or None}
        return cls.checked(values, "The decision")


class Decision(Document):
    """An entry that can say who made it."""

    decided: Annotated[Decider | None, Field(exclude_if=absent)] = None
    """None if the node itself made the entry, or nobody's name was recorded."""


class Dataset(Decision):
    """A dataset, and the lifetime cap of each patient who is ever in it."""

    kind: Literal["dataset"] = "dataset"
    name: Name
    path: str
    epsilon_cap: Annotated[float, Field(gt=0)]
    delta_cap: Annotated[float, Field(gt=0, lt=1)]
    unit: Unit
    colluders: Colluders
    reading: Annotated[ReadOptions, Field(exclude_if=lambda reading: reading == AS_FOUND)] = AS_FOUND
    plain_sums: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether the operator has ruled out the filter."""


class CapRule(Document):
    """How a dataset's cap adds up its studies. Without such an entry, it takes plain sums."""

    kind: Literal["rule"] = "rule"
    dataset: Name
    rule: RuleName


class PatientGroup(Document):
    """Some patients of a dataset's current catalogue who have spent alike. Under a cap by image they are images."""

    datasets: list[Name]
    """The datasets that they have ever been in."""
    caps: list[Name]
    """The datasets among those whose caps hold for them."""
    studies: list[int]
    """The approvals that were charged to them, each by its serial number among the ledger's approvals."""
    patients: Annotated[int, Field(ge=0)]


Budgets = dict[Name, list[PatientGroup]]
"""The patients of every dataset, as they stand after an entry. It holds counts, and no id or hash of one."""


class Version(Decision):
    """A dataset has been read into a new version of its catalogue."""

    kind: Literal["version"] = "version"
    dataset: Name
    number: Annotated[int, Field(ge=1)]
    reading: ReadOptions
    layout: Layout
    per: str
    """Whether its images, exams or volumes were checked to have one label each."""
    capacity: Capacity = Capacity()
    catalogue: Hex32
    index: Hex32
    """The hash of the index of all who have ever been in the dataset."""
    indexed: int
    """How many patients that index has."""
    added: int
    changed: int
    gone: int
    budgets: Budgets
    file_lists: dict[Hex32, Hex32]
    """For the hash of each open study's list of files, the hash of that list with the files' new names."""


class Upgrade(Document):
    """The patients of studies that are older than the catalogue have been put into an index."""

    kind: Literal["upgrade"] = "upgrade"
    dataset: Name
    index: Hex32
    participants: dict[Hex32, Hex32]
    """The hash of each study's list of participants, by the study's digest."""


class Lost(Decision):
    """It is no longer known whom some studies were charged to, so they count for all who may have been in them."""

    kind: Literal["lost"] = "lost"
    dataset: Name
    studies: list[Hex32]
    index: bool
    """Whether the dataset's index is lost too. Then anybody who is ever in the dataset may have been."""


SkipReason = Literal["label", "series", "no_id", "excluded", "unreadable"]


class Approval(Decision):
    """A study's reserved budget, with all that is needed to account it again."""

    kind: Literal["approval"] = "approval"
    digest: Hex32
    study: Name
    dataset: Name
    version: Annotated[int, Field(ge=0)]
    """The version of the dataset's catalogue. It is 0 for a study that was approved without one."""
    files: Hex32
    """The hash of the list of approved files, which is kept while the study is open."""
    participants: Annotated[Hex32 | None, Field(exclude_if=absent)] = None
    """The hash of the list of those who were charged."""
    budgets: Annotated[Budgets, Field(exclude_if=unset)] = Field(default={})
    reading: Annotated[ReadOptions, Field(exclude_if=lambda reading: reading == AS_FOUND)] = AS_FOUND
    """The dataset's options, with the aliases that were given for this study."""
    capacity: Annotated[Capacity, Field(exclude_if=lambda capacity: capacity == Capacity())] = Capacity()
    """The capacity of that version."""
    cache_bytes: Annotated[int, Field(ge=0, exclude_if=unset)] = 0
    """What the study's features would take at that capacity."""
    examples: Annotated[int | None, Field(exclude_if=absent)] = None
    skipped: Annotated[dict[SkipReason, int], Field(exclude_if=unset)] = Field(default={})
    """How many images of the charged patients the study does not use, for each reason."""
    epsilon: Annotated[float, Field(ge=0)]
    """The charge, in the cap's measure."""
    privacy: Privacy
    hospitals: int
    stages: list[Stage]
    about: Annotated[About, Field(exclude_if=unset)] = UNSTATED


class Decline(Decision):
    """The hospital will not take part in a study."""

    kind: Literal["decline"] = "decline"
    digest: Hex32
    study: Name


class Release(Document):
    """A round's answer, which is recorded before it is sent."""

    kind: Literal["release"] = "release"
    digest: Hex32
    stage: StageName
    round: int
    hospitals: int
    trusted: Annotated[int | None, Field(exclude_if=absent)] = None
    """How many of those shared the noise with this hospital, itself included. Without it, all did."""
    sha256: Hex32
    exclusions: Annotated[int, Field(exclude_if=unset)] = 0
    """How many of the ledger's exclusions had been made when its round began, and so held in it."""


class Failure(Document):
    """A round that was begun and gave no release. It is spent like one, since how it failed may tell of patients."""

    kind: Literal["failure"] = "failure"
    digest: Hex32
    stage: StageName
    round: int


class Closing(Decision):
    """A study gets no further answer."""

    kind: Literal["closing"] = "closing"
    digest: Hex32
    reason: Literal["finished", "withdrawn", "cancelled"]
    """The hospital withdraws from a study, and its server cancels one."""


class Policy(Decision):
    """What a study must offer before it can be approved here. The latest one counts."""

    kind: Literal["policy"] = "policy"
    min_hospitals: Quorum = 2
    min_colluders: Colluders = 0
    patient_ids: bool = False
    stated: Annotated[list[Subject], Field(exclude_if=unset)] = Field(default=[])
    """What a study must say about itself."""

    def objections(self, privacy: Privacy, about: About) -> list[str]:
        """Return a sentence for each of this policy's demands that a study does not meet."""
        objections = []
        if privacy.min_hospitals < self.min_hospitals:
            objections.append(
                f"It needs at least {self.min_hospitals} hospitals in every round, not {privacy.min_hospitals}."
            )
        if privacy.colluders < self.min_colluders:
            objections.append(
                f"It needs ε to hold against {self.min_colluders} colluding hospitals, not {privacy.colluders}."
            )
        if self.patient_ids and privacy.unit != "patient":
            objections.append(f"It needs protection by patient, not by {privacy.unit}.")
        unstated = [subject for subject in dict.fromkeys(self.stated) if not getattr(about, subject)]
        return objections + [f"It needs the study to state about.{subject}." for subject in unstated]


class TrustedCard(Document):
    """Another hospital's identity key, as the operator got it from its owner."""

    hospital: Name
    fingerprint: Hex32
    source: str
    """The file or the address that the operator gave."""


class Trust(Decision):
    """The operator has these cards from their owners."""

    kind: Literal["trust"] = "trust"
    cards: list[TrustedCard]


class Distrust(Decision):
    """The operator no longer trusts a hospital's card."""

    kind: Literal["distrust"] = "distrust"
    hospital: Name


class Restored(Decision):
    """The folder is an older copy, so the entries before this one may not be all that happened."""

    kind: Literal["restored"] = "restored"
    forgotten: Annotated[Hex32 | None, Field(exclude_if=absent)] = None
    """If the node noticed by itself, the epoch of the mark that showed it."""
    lost_entry: Annotated[Hex32 | None, Field(exclude_if=absent)] = None
    """The hash of that mark's entry."""


class ExclusionsConfirmed(Decision):
    """After a restore, the operator says that everybody who should be excluded is."""

    kind: Literal["exclusions_confirmed"] = "exclusions_confirmed"


class Priced(Document):
    """A study's charge in the measure of one cap."""

    unit: Unit
    colluders: Colluders
    covered: bool
    epsilon: Annotated[float, Field(ge=0)]


class StudyCharge(Document):
    """A study as a filed export has it, with its charge in each measure."""

    digest: Hex32
    delta: float
    stages: list[Stage]
    prices: list[Priced]


class Recovered(Decision):
    """What a filed export says of the studies on a dataset, after a restore."""

    kind: Literal["recovered"] = "recovered"
    dataset: Name
    studies: list[StudyCharge]
    """The studies that were forgotten. Each counts for everybody who is ever in the dataset."""
    begun: list[Hex32]
    """The studies that this ledger has, and that did begin."""
    unlisted: Annotated[list[float], Field(min_length=2, max_length=2)]
    """The ε and δ that the export has beyond its studies."""
    export_length: int = 0
    export_epoch: Annotated[Hex32 | None, Field(exclude_if=absent)] = None
    """With the length, how far the ledger had come when the export was made."""
    is_complete: bool
    """Whether nothing shows that the export lacks some spending. Only then is the dataset unblocked."""


class Spent(Decision):
    """All that a dataset has spent up to now, as the operator knows it."""

    kind: Literal["spent"] = "spent"
    dataset: Name
    epsilon: Annotated[float, Field(ge=0)]
    delta: Annotated[float, Field(ge=0)]


class IdsAccepted(Decision):
    """The operator overruled the identity check. It holds no id."""

    kind: Literal["ids_accepted"] = "ids_accepted"
    dataset: Name
    doubts: dict[Kind, int]
    """How many of each kind were overruled."""
    reason: Text


class Retired(Document):
    """An entry of an earlier release that no longer has any effect."""

    kind: Literal["retired"] = "retired"
    words: str


class OtherNumbering(Decision):
    """The operator says that an id means different people in two datasets."""

    kind: Literal["other_numbering"] = "other_numbering"
    dataset: Name
    other: Name
    reason: Text


class Conversion(Document):
    """A study's charge in another measure than that of its own dataset's cap."""

    kind: Literal["conversion"] = "conversion"
    digest: Hex32
    unit: Unit
    colluders: Colluders
    covered: Annotated[bool, Field(exclude_if=unset)] = False
    epsilon: Annotated[float, Field(ge=0)]


class Exclusion(Decision):
    """Patients who are used no more. It holds no id, and no hash of one."""

    kind: Literal["exclusion"] = "exclusion"
    patients: int
    """How many are newly excluded."""
    register_hash: Hex32
    """The hash of the node's register of all its excluded patients."""
    file_lists: dict[Hex32, Hex32]
    """For the hash of each catalogue or list of approved files that had any of them, its hash without them."""
    budgets: Annotated[Budgets, Field(exclude_if=unset)] = Field(default={})
    anew: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether the earlier register was lost, so that the operator entered all the patients again."""


class Move(Decision):
    """A dataset is at another path. Its cap goes with it."""

    kind: Literal["move"] = "move"
    dataset: Name
    path: str
    file_lists: dict[Hex32, Hex32]
    """For the hash of its catalogue and of each list of its approved files, the hash with the new paths."""


_OfDatasets = Dataset | Version | Move | CapRule | IdsAccepted | OtherNumbering | Exclusion
_OfStudies = Policy | Trust | Distrust | Approval | Conversion | Decline | Release | Failure | Closing
_OfRecovery = Restored | Spent | Recovered | ExclusionsConfirmed | Lost | Upgrade | Retired
Entry = _OfDatasets | _OfStudies | _OfRecovery
_ENTRY = TypeAdapter[Entry](Annotated[Entry, Field(discriminator="kind")])


def read_entry(body: str) -> Entry:
    """Parse the stored text of an entry of any release. It raises ValueError if that is none."""
    return _ENTRY.validate_python(upgraded_entry(from_json(body)))
