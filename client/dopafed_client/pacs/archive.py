"""What dopafed asks of a PACS, whichever protocol it speaks, and how the operator says to reach one."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from dopafed_common.errors import RunError, UserError

if TYPE_CHECKING:
    from pydicom import Dataset

Level = Literal["STUDY", "SERIES", "IMAGE"]
UID_OF: dict[Level, str] = {"STUDY": "StudyInstanceUID", "SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}
MAX_MATCHES: dict[Level, int] = {"STUDY": 2000, "SERIES": 2000, "IMAGE": 200_000}
"""A PACS that gives more has ignored the query's keys."""
TIMEOUT = 300.0
"""The seconds for which a PACS may be silent. It may first have to recall a study from slow storage."""
# Some anonymisers put letters in a UID. None of these can be a path, a wildcard or a list.
_UID = re.compile(r"[0-9][0-9A-Za-z.-]{0,126}[0-9A-Za-z]")


class RequestFailed(UserError):
    """The PACS is there, and has not done one thing that it was asked. Other requests may succeed."""


class Unreachable(RunError):
    """The PACS does not answer, so nothing more is asked of it."""


@dataclass(frozen=True)
class Access:
    """The operator's options for reaching a PACS. It holds no secret, only where to find one."""

    user: str | None = None
    password_file: Path | None = None
    token_file: Path | None = None
    ca_file: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    aet: str = "DOPAFED"
    move_listen: str | None = None
    unencrypted: bool = False
    pause: float = 0.0


@dataclass(frozen=True, repr=False)
class Login:
    """A user's password, or a function that gives the current token. Either may be missing."""

    user: str | None = None
    password: str | None = None
    token: Callable[[], str] | None = None


class Archive(Protocol):
    """A PACS. Each method raises RequestFailed or Unreachable."""

    def find(self, level: Level, keys: Mapping[str, str], fields: Sequence[str]) -> "list[Dataset]":
        """Return all that the PACS matches to these keys, which may be more than equals them."""

    def retrieve(self, study: str, series: str, sop_classes: set[str], keep: "Callable[[Dataset], None]") -> None:
        """Give each instance of a series to `keep`, as the PACS has stored it. `sop_classes` are those it may have."""

    def store(self, instance: "Dataset") -> None:
        """Send one instance."""

    def close(self) -> None:
        """End any connection."""


def text_of(dataset: "Dataset", keyword: str) -> str:
    """Return a field as text without its padding, which is empty if the field is absent."""
    return str(dataset.get(keyword) or "").strip(" \0")


def is_uid(text: str) -> bool:
    """Say whether a text can go into a query, a URL and a file's name as a UID."""
    return bool(_UID.fullmatch(text))


def matches(archive: Archive, level: Level, keys: Mapping[str, str], fields: Sequence[str] = ()) -> "list[Dataset]":
    """Return the studies, series or instances whose fields equal `keys`, each once and in the order of their UIDs.

    A PACS may ignore case, match a part of a text, or ignore a key. The UIDs of higher levels are taken on trust,
    since a reply need not repeat them.
    """
    above = list(UID_OF.values())[: list(UID_OF).index(level)]
    found = {}
    for one in archive.find(level, keys, [UID_OF[level], *fields]):
        if all(text_of(one, key) == value for key, value in keys.items() if key not in above or text_of(one, key)):
            # Two patients' studies may have one UID, and must not pass for one.
            found[text_of(one, UID_OF[level]), *(text_of(one, key) for key in fields if level == "STUDY")] = one
    unfit = [uid for uid, *_ in found if not is_uid(uid)]
    if unfit:
        raise RequestFailed(f"the PACS gives {unfit[0]!r:.80} as a {UID_OF[level]}, which is no UID")
    return [found[key] for key in sorted(found)]


def require_few(level: Level, count: int) -> None:
    """Raise RequestFailed once a reply has more matches than any query of ours can have."""
    if count > MAX_MATCHES[level]:
        raise RequestFailed(
            f"the PACS gives more than {MAX_MATCHES[level]:,} matches, so it may ignore the query's keys"
        )
