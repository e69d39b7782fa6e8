"""What a ledger records."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from dopafed_common.data.identity import Kind
from dopafed_common.data.reading import AS_FOUND, Reading
from dopafed_common.privacy.rules import RuleName
from dopafed_common.privacy.stage import Stage, Unit
from dopafed_common.schema import Document, Hex32, Name, Text, unset
from dopafed_common.stages.table import StageName
from dopafed_common.study.plan import Colluders, Quorum
from dopafed_common.study.terms import Privacy


class Dataset(Document):
    """A dataset and its lifetime cap."""

    kind: Literal["dataset"] = "dataset"
    name: Name
    path: str
    epsilon_cap: Annotated[float, Field(gt=0)]
    delta_cap: Annotated[float, Field(gt=0, lt=1)]
    unit: Unit
    colluders: Colluders
    reading: Annotated[Reading, Field(exclude_if=lambda reading: reading == AS_FOUND)] = AS_FOUND
    """Fixed with the cap, since it says who is a patient."""
    plain_sums: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether the operator has ruled out the filter."""


class CapRule(Document):
    """How a dataset's cap adds up its studies."""

    kind: Literal["rule"] = "rule"
    dataset: Name
    rule: RuleName


class Approval(Document):
    """A study's reserved budget, with all that is needed to account it again."""

    kind: Literal["approval"] = "approval"
    digest: Hex32
    study: Name
    dataset: Name
    files: Hex32
    """The hash of the list of approved files."""
    epsilon: Annotated[float, Field(ge=0)]
    """The charge, in the cap's measure."""
    privacy: Privacy
    hospitals: int
    stages: list[Stage]


class Release(Document):
    kind: Literal["release"] = "release"
    digest: Hex32
    stage: StageName
    round: int
    hospitals: int
    sha256: Hex32


class Failure(Document):
    """A round that was begun and gave no release. It is spent like one, since how it failed may tell of patients."""

    kind: Literal["failure"] = "failure"
    digest: Hex32
    stage: StageName
    round: int


class Closing(Document):
    kind: Literal["closing"] = "closing"
    digest: Hex32
    reason: Literal["finished", "withdrawn"]


class Policy(Document):
    """What a study must offer before it can be approved here. The latest one counts."""

    kind: Literal["policy"] = "policy"
    min_hospitals: Quorum = 2
    min_colluders: Colluders = 0
    patient_ids: bool = False

    def objections(self, privacy: Privacy) -> list[str]:
        tests = {
            f"It needs at least {self.min_hospitals} hospitals in every round, not {privacy.min_hospitals}.": (
                privacy.min_hospitals >= self.min_hospitals
            ),
            f"It needs ε to hold against {self.min_colluders} colluding hospitals, not {privacy.colluders}.": (
                privacy.colluders >= self.min_colluders
            ),
            f"It needs protection by patient, not by {privacy.unit}.": privacy.unit == "patient"
            or not self.patient_ids,
        }
        return [words for words, is_met in tests.items() if not is_met]


class Restored(Document):
    """The folder is an older copy, so the entries before this one may not be all that happened."""

    kind: Literal["restored"] = "restored"


class Spent(Document):
    """All that a dataset has spent up to now, as the operator knows it."""

    kind: Literal["spent"] = "spent"
    dataset: Name
    epsilon: Annotated[float, Field(ge=0)]
    delta: Annotated[float, Field(ge=0)]


class IdsAccepted(Document):
    """The operator overruled the identity check. It holds no id."""

    kind: Literal["ids_accepted"] = "ids_accepted"
    dataset: Name
    doubts: dict[Kind, int]
    """How many of each kind were overruled."""
    reason: Text


class Overlap(Document):
    """Two datasets have a patient id in common, so the studies on each count against the caps of both."""

    kind: Literal["overlap"] = "overlap"
    dataset: Name
    other: Name


class OtherNumbering(Document):
    """The operator says that an id means different people in two datasets. This undoes their overlap for good."""

    kind: Literal["other_numbering"] = "other_numbering"
    dataset: Name
    other: Name
    reason: Text


class Conversion(Document):
    """A study's charge for a shared cap whose measure differs from that of the study's own dataset."""

    kind: Literal["conversion"] = "conversion"
    digest: Hex32
    unit: Unit
    colluders: Colluders
    covered: Annotated[bool, Field(exclude_if=unset)] = False
    epsilon: Annotated[float, Field(ge=0)]


Entry = (Dataset | Approval | Release | Failure | Closing | Policy | Restored | Spent) | (
    IdsAccepted | Overlap | OtherNumbering | Conversion | CapRule
)
ENTRY = TypeAdapter[Entry](Annotated[Entry, Field(discriminator="kind")])
