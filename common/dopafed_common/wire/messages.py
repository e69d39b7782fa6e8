"""The requests that a hospital answers. Each is a JSON header and a binary payload in a Flower message.

| Request | Header, payload | Reply |
|---|---|---|
| name | none | `Introduction`; only a SuperLink, which has no certificates of ours, needs it |
| offer | none, the study | a signed agreement key, which means "ready" |
| pool | `PoolPart`, some public images | `PoolHeld` |
| round | `Round`, the query | `Share`, masked integers |
| finish | `Finish`, the model and then the student | empty |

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


class Refusal(IntEnum):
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
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.words)
        self.refusal = refusal


class Introduction(Document):
    hospital: Name


class PoolPart(Document):
    """Whole files, one after another. A part with none only asks how many the hospital holds."""

    digest: Hex32
    first: Annotated[int, Field(ge=0)]
    sizes: list[Annotated[int, Field(ge=1)]]


class PoolHeld(Document):
    images: Annotated[int, Field(ge=0)]


class Round(Document):
    digest: Hex32
    stage: StageName
    number: Annotated[int, Field(ge=1)]
    roster: Annotated[list[SignedKey], Field(max_length=MAX_HOSPITALS)]


class Share(Document):
    trusted: Annotated[int, Field(ge=1, le=MAX_HOSPITALS)]
    """How many of the round's hospitals this one trusted, itself included. Its share of the noise follows from that."""


class Finish(Document):
    digest: Hex32
    outcome: Outcome
    student_size: Annotated[int, Field(ge=1)] | None = None
    """How many of the payload's last bytes are the student."""


def pack(header: Document | None = None, payload: bytes = b"") -> RecordDict:
    text = header.model_dump_json() if header else ""
    return RecordDict({"dopafed": ConfigRecord({"header": text, "payload": payload})})


def unpack(content: RecordDict) -> tuple[str, bytes]:
    record = content.config_records.get("dopafed") or ConfigRecord()
    header, payload = record.get("header"), record.get("payload")
    if not isinstance(header, str) or not isinstance(payload, bytes):
        raise UserError("The message is not one of dopafed's.")
    return header, payload
