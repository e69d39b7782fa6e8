"""hospitals.json: who is invited, who has joined, and who no longer may.

The running server and the researcher's commands share the file. A change takes a lock and replaces the file in one
step. Every question reads the file again, so an enrolment or a revocation holds from the very next call.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from cryptography import x509
from filelock import FileLock
from pydantic import Field

from dopafed_common.errors import UserError
from dopafed_common.identity.certificates import holder_name, load_certificate
from dopafed_common.schema import Document, Hex32, Name
from dopafed_common.storage import RESTORE, StoredFileError, read_stored, stored_document, write_whole
from dopafed_server.enrolment.authority import Holder, Role

REGISTRY = "hospitals.json"
_MARK = "hospitals.used"
_FIX = f"{RESTORE} If there is none, remove it and {_MARK}, and invite every hospital again."


class UnwelcomeError(UserError):
    """A certificate opens no session. Unless that is final, a clock or a restored file may end it, so a node waits."""

    def __init__(self, words: str, is_final: bool) -> None:
        super().__init__(words)
        self.is_final = is_final


class Member(Document):
    """A hospital that has joined."""

    identity: Hex32
    certificate: str
    earlier: str | None = None
    """The serial number of the certificate that it renewed with, which counts until it expires, since the answer with
    the new one may have been lost."""

    @property
    def holder(self) -> Holder:
        return Holder.of(self.certificate.encode())


class Registry(Document):
    """The content of the file."""

    format: Literal[1] = 1
    invites: dict[Name, str]
    """The serial number of each name's newest invitation. Older ones are void."""
    members: dict[Name, Member]
    former: dict[Name, list[Hex32]] = Field(default_factory=dict)
    """The identity keys of enrolments that were revoked or have lapsed."""

    def objection(self, holder: Holder) -> UnwelcomeError | None:
        """Return why a certificate opens no session, or None if it does."""
        member = self.members.get(holder.name)
        if holder.role != Role.HOSPITAL:
            return UnwelcomeError("This is not the certificate of a hospital that joined.", is_final=True)
        if member is None or holder.serial not in (member.holder.serial, member.earlier):
            if holder.name in self.former:
                return UnwelcomeError("The researcher has revoked this certificate.", is_final=True)
            return UnwelcomeError(
                "The server's list of hospitals lacks this certificate, as when either side is restored from an old "
                "backup. Ask the researcher for a new invitation.",
                is_final=False,
            )
        if holder.has_expired:
            return UnwelcomeError(
                f"By the server's clock, this certificate expired on {holder.expires:%Y-%m-%d}. The researcher must "
                "set that clock, or send a new invitation.",
                is_final=False,
            )
        return None

    def retire(self, name: str) -> None:
        """End an enrolment, and leave the name's invitation."""
        member = self.members.pop(name, None)
        if member:
            self.former.setdefault(name, []).append(member.identity)


class RegistryFile:
    """The file is made with the first invitation. From then on a mark beside it tells a lost file from a new server."""

    def __init__(self, folder: Path, authority: x509.Certificate) -> None:
        self.lock = FileLock(folder / "hospitals.lock")
        self._path = folder / REGISTRY
        self._mark = folder / _MARK
        self._authority = authority
        self._last_sound = self.read()
        if self._path.exists() and not self._mark.exists():
            with suppress(OSError):  # A home that cannot be written can still be read.
                self._mark.touch()

    def read(self) -> Registry:
        """Return the registry as it is on the disk now. Do not alter it: equal content gives the same object."""
        if not self._mark.exists() and not self._path.exists():
            return Registry(invites={}, members={})
        self._last_sound = registry = _parsed(read_stored(self._path, _FIX), self._path, self._authority)
        return registry

    def last_sound(self) -> Registry:
        """Return the registry, or the last one that could be read. Never use it to let a caller in.

        It is for a running study, which outlasts damage to the file.
        """
        with suppress(StoredFileError):
            return self.read()
        return self._last_sound

    @contextmanager
    def changing(self) -> Iterator[Registry]:
        """Give a copy of the registry under the lock, and store it if the block ends without an error."""
        with self.lock:
            registry = self.read().model_copy(deep=True)
            yield registry
            write_whole(self._path, registry.encoded(), private=True)
            self._mark.touch()


@functools.lru_cache(maxsize=4)
def _parsed(content: bytes, path: Path, authority: x509.Certificate) -> Registry:
    registry = stored_document(Registry, content, path, _FIX)
    for name, member in registry.members.items():
        _require_own(name, member.certificate, path, authority)
    return registry


@functools.cache  # Otherwise every enrolment would verify every hospital's certificate again.
def _require_own(name: str, certificate: str, path: Path, authority: x509.Certificate) -> None:
    what = f"The certificate of {name} in {path}"
    if holder_name(load_certificate(certificate, authority, what, _FIX)) != name:
        raise StoredFileError(f"{what} has another hospital's name. {_FIX}")
