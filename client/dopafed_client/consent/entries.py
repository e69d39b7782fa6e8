"""What a ledger records."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from dopafed_common.privacy.stage import Stage, StageName
from dopafed_common.schema import Document, Hex32, Name
from dopafed_common.study.frozen import Privacy
from dopafed_common.study.plan import Colluders, Unit


class Dataset(Document):
    """A dataset and its lifetime cap."""

    kind: Literal["dataset"] = "dataset"
    name: Name
    path: str
    epsilon_cap: Annotated[float, Field(gt=0)]
    delta_cap: Annotated[float, Field(gt=0, lt=1)]
    unit: Unit
    colluders: Colluders


class Approval(Document):
    """A study's reserved budget, with all that is needed to account it again."""

    kind: Literal["approval"] = "approval"
    digest: Hex32
    study: Name
    dataset: Name
    files: Hex32
    """The hash of the frozen file list."""
    epsilon: Annotated[float, Field(ge=0)]
    """The charge, at the cap's unit and colluders."""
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


class Closing(Document):
    kind: Literal["closing"] = "closing"
    digest: Hex32
    reason: Literal["finished", "withdrawn"]


Entry = Dataset | Approval | Release | Closing
ENTRY = TypeAdapter[Entry](Annotated[Entry, Field(discriminator="kind")])
