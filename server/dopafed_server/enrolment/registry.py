"""hospitals.json: who is invited, who has joined, and who no longer may."""

from typing import Literal

from pydantic import Field

from dopafed_common.schema import Document, Hex32, Name
from dopafed_server.enrolment.authority import Holder, Role


class Member(Document):
    identity: Hex32
    certificate: str
    earlier: str | None = None
    """The serial number of the certificate that it renewed with, which counts until it expires, since the answer with
    the new one may have been lost."""

    @property
    def holder(self) -> Holder:
        return Holder.of(self.certificate.encode())


class Registry(Document):
    format: Literal[1] = 1
    invites: dict[Name, str]
    """The serial number of each name's newest invitation. Older ones are void."""
    members: dict[Name, Member]
    former: dict[Name, list[Hex32]] = Field(default_factory=dict)
    """The identity keys of enrolments that were revoked or have lapsed."""

    def objection(self, holder: Holder) -> str | None:
        member = self.members.get(holder.name)
        if holder.role != Role.HOSPITAL:
            return "This is not the certificate of a hospital that joined."
        if member is None or holder.serial not in (member.holder.serial, member.earlier):
            return "The researcher has revoked this certificate."
        return "This certificate has expired." if holder.has_expired else None

    def remove(self, name: str) -> None:
        self.invites.pop(name, None)
        if member := self.members.pop(name, None):
            self.former.setdefault(name, []).append(member.identity)
