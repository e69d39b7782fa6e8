"""The requests that a hospital answers. Each is a JSON header and a binary payload in a Flower message.

| Request | Header, payload | Reply |
|---|---|---|
| name | none | `Introduction`; only a SuperLink, which has no certificates of ours, needs it |
| offer | none, the study | a signed agreement key, which means "ready" |
| pool | `PoolPart`, some public images | `PoolHeld` |
| round | `Round`, the query | `Share`, masked integers |
| finish | `Finish`, the model and then the student | empty |
| cancel | `Cancel`, none | empty |

Any of them may get a `Refusal` instead, which is a fixed code.
"""

from enum import IntEnum
from typing import Annotated

from flwr.app import ConfigRecord, RecordDict
from pydantic import Field

from dopafed_common.errors import UserError
from dopafed_common.identity.keys import SignedKey
from dopafed_common.reports.result import Outcome
from dopafed_common.schema import Document, Hex32, Name
from dopafed_common.stages.table import StageName
from dopafed_common.study.plan import MAX_HOSPITALS

NAME = "query.name"
OFFER = "query.offer"
POOL = "query.pool"
ROUND = "train.round"
FINISH = "query.finish"
CANCEL = "query.cancel"


class Refusal(IntEnum):
    """The fixed codes with which a hospital refuses a request."""

    # Flower keeps the low numbers for its own errors.
    UNREACHABLE = 100
    MALFORMED = 101
    NOT_LISTED = 102
    NOT_APPROVED = 103
    PREPARING = 104
    CLOSED = 105
    BAD_ROSTER = 106
    ROUND_NOT_OPEN = 107
    LOCAL_FAULT = 108
    NEEDS_PUBLIC_IMAGES = 109
    UNREAD = 110
    DECLINED = 111
    OVER_THE_CAP = 112

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


class Refused(Exception):
    """Raised at a hospital to answer the current request with a refusal."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.words)
        self.refusal = refusal


class Introduction(Document):
    """A SuperNode's own word on which hospital it is."""

    hospital: Name


class PoolPart(Document):
    """The header of some whole files, one after another. A part with none only asks how many the hospital holds."""

    digest: Hex32
    first: Annotated[int, Field(ge=0)]
    sizes: list[Annotated[int, Field(ge=1)]]


class PoolHeld(Document):
    """How many of a study's public images a hospital has."""

    images: Annotated[int, Field(ge=0)]


class Round(Document):
    """A request for one private sum, with the signed keys of all the hospitals that are asked."""

    digest: Hex32
    stage: StageName
    number: Annotated[int, Field(ge=1)]
    roster: Annotated[list[SignedKey], Field(max_length=MAX_HOSPITALS)]


class Share(Document):
    """The header of a hospital's masked integers."""

    trusted: Annotated[int, Field(ge=1, le=MAX_HOSPITALS)]
    """How many of the round's hospitals this one trusted, itself included. Its share of the noise follows from that."""


class Finish(Document):
    """The header of a finished study's model and student."""

    digest: Hex32
    outcome: Outcome
    student_size: Annotated[int, Field(ge=1)] | None = None
    """How many of the payload's last bytes are the student."""


class Cancel(Document):
    """The news that the researcher has withdrawn a study."""

    digest: Hex32


def pack(header: Document | None = None, payload: bytes = b"") -> RecordDict:
    """Return the content of a Flower message with this header and payload."""
    text = header.model_dump_json() if header else ""
    return RecordDict({"dopafed": ConfigRecord({"header": text, "payload": payload})})


def unpack(content: RecordDict) -> tuple[str, bytes]:
    """Return a message's header, as JSON text that is not yet validated, and its payload."""
    record = content.config_records.get("dopafed") or ConfigRecord()
    header, payload = record.get("header"), record.get("payload")
    if not isinstance(header, str) or not isinstance(payload, bytes):
        raise UserError("The message is not one of dopafed's.")
    return header, payload
