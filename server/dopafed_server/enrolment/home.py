"""The server's folder: its address and keys, open invitations, and the hospitals that have joined."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from dopafed_common.errors import UserError
from dopafed_common.identity.certificates import (
    Address,
    Invite,
    is_loopback,
    load_certificate,
    load_tls_key,
    require_pair,
    split_address,
)
from dopafed_common.identity.keys import Enrolment, NodeNote, private_pem
from dopafed_common.schema import NAME_RULE, Document, is_name
from dopafed_common.storage import RESTORE, private_folder, read_document, read_stored, sweep, write_whole
from dopafed_server.enrolment.authority import Authority, Holder, Role, new_key
from dopafed_server.enrolment.registry import REGISTRY, Member, RegistryFile

FOLDER = "server"
_NOTES = "notes"
_SETTINGS = "server.json"
_AUTHORITY_KEY = "authority.key"
_TLS_KEY = "tls.key"
_FIX = f"{RESTORE} If there is none, make a new server in another --home, and invite every hospital again."


class _Addresses(Document):
    address: Address
    listen: Address | None


class Settings(Document):
    """The content of server.json."""

    format: Literal[1] = 1
    address: Address
    listen: Address
    authority: str
    certificate: str


class ServerHome:
    """A server's folder, with its keys and certificates checked."""

    def __init__(self, home: Path) -> None:
        self.folder = home / FOLDER
        path = self.folder / _SETTINGS
        if not path.exists() and not (self.folder / REGISTRY).exists():
            raise UserError(f"There is no server in {home}. Run `dopafed server init`, or give --home.")
        self.settings = read_document(Settings, path, _FIX)
        authority = load_certificate(self.settings.authority, None, f"The authority's certificate in {path}", _FIX)
        self.certificate = load_certificate(self.settings.certificate, authority, f"The certificate in {path}", _FIX)
        self.tls_key = private_pem(_key_of(self.certificate, self.folder / _TLS_KEY))
        self.cache = self.folder / "cache"
        self._authority = Authority(_key_of(authority, self.folder / _AUTHORITY_KEY), authority.not_valid_before_utc)
        self._registry = RegistryFile(self.folder, authority)

    @classmethod
    def create(cls, home: Path, address: str, listen: str | None) -> "ServerHome":
        """Make a new server that hospitals reach at `address`. `listen` is where it binds, if that differs."""
        _Addresses.checked({"address": address, "listen": listen}, "The server's address")
        folder = private_folder(home / FOLDER)
        if (folder / _SETTINGS).exists() or (folder / REGISTRY).exists():
            raise UserError(f"There is already a server in {home}. For another one, use another --home.")
        host, port = split_address(address)
        authority_key, tls_key = new_key(), new_key()
        authority = Authority(authority_key)
        settings = Settings(
            address=address,
            listen=listen or (address if is_loopback(address) else f"[::]:{port}"),
            authority=authority.own_certificate().decode(),
            certificate=authority.issue(Role.SERVER, host, tls_key.public_key()).decode(),
        )
        write_whole(folder / _AUTHORITY_KEY, private_pem(authority_key), private=True)
        write_whole(folder / _TLS_KEY, private_pem(tls_key), private=True)
        write_whole(folder / _SETTINGS, settings.encoded())
        return cls(home)

    def invite(self, name: str, folder: Path, days: float | None = None) -> Path:
        """Write NAME.invite into `folder`, and return its path. It replaces any earlier invitation for the name."""
        if not is_name(name):
            raise UserError(f"A hospital's name {NAME_RULE}; {name!r} is not.")
        key = new_key()
        certificate = self._authority.issue(Role.INVITE, name, key.public_key(), days)
        invite = Invite(
            hospital=name,
            address=self.settings.address,
            authority=self.settings.authority,
            certificate=certificate.decode(),
            key=private_pem(key).decode(),
        )
        path = folder / f"{name}.invite"
        with self._registry.changing() as registry:
            member = registry.members.get(name)
            if member and not member.holder.has_expired:
                raise UserError(f"The hospital {name} has already joined. To replace its node, first revoke it.")
            write_whole(path, invite.encoded(), private=True)
            # A member that seems to have lapsed stays until it joins again, since this clock may be wrong.
            registry.invites[name] = Holder.of(certificate).serial
        return path

    def check_invitation(self, invitee: Holder) -> None:
        """Raise UserError unless the certificate is the newest invitation for its name."""
        serial = self._registry.read().invites.get(invitee.name)
        if invitee.role != Role.INVITE or serial is None:
            raise UserError("It has been revoked. Ask the researcher for a new one.")
        if serial != invitee.serial:
            raise UserError("It has been replaced by a newer one. Ask the researcher for that.")

    def enrol(self, invitee: Holder, enrolment: Enrolment) -> bytes:
        """Trade an invitation for a certificate, once. Asking again with the same identity gives the same one."""
        key = _requested_key(enrolment)
        with self._registry.changing() as registry:
            self.check_invitation(invitee)
            member = registry.members.get(invitee.name)
            if member and member.holder.has_expired and not invitee.has_expired:
                registry.retire(invitee.name)
            if invitee.name not in registry.members:
                if any(member.identity == enrolment.identity for member in registry.members.values()):
                    raise UserError("This node's identity key has already joined under another name.")
                certificate = self._authority.issue(Role.HOSPITAL, invitee.name, key).decode()
                registry.members[invitee.name] = Member(identity=enrolment.identity, certificate=certificate)
            member = registry.members[invitee.name]
        if member.identity != enrolment.identity:
            raise UserError("It has already been used. If not by your hospital, tell the researcher at once.")
        return member.certificate.encode()

    def renew(self, holder: Holder, enrolment: Enrolment) -> bytes:
        """Return a certificate that is valid whenever the caller's is and for longer, or else its present one."""
        key = _requested_key(enrolment)
        with self._registry.changing() as registry:
            self.require_welcome(holder)
            if registry.members[holder.name].identity != enrolment.identity:
                raise UserError("The request is not signed by this hospital's identity key.")
            if holder.is_worth_renewing:
                certificate = self._authority.issue(Role.HOSPITAL, holder.name, key).decode()
                renewed = Member(identity=enrolment.identity, certificate=certificate, earlier=holder.serial)
                registry.members[holder.name] = renewed
        return registry.members[holder.name].certificate.encode()

    def revoke(self, name: str) -> None:
        """End a hospital's enrolment, or void its invitation."""
        with self._registry.changing() as registry:
            known = sorted(registry.invites.keys() | registry.members.keys())
            if name not in known:
                raise UserError(f"{name!r} is neither invited nor enrolled. These are: {', '.join(known) or 'nobody'}.")
            registry.invites.pop(name, None)
            registry.retire(name)

    def require_welcome(self, holder: Holder) -> None:
        """Raise UnwelcomeError unless the certificate may open a session."""
        objection = self._registry.read().objection(holder)
        if objection:
            raise objection

    def unwelcome(self, holders: Iterable[Holder]) -> set[Holder]:
        """Return those of the certificates that may no longer have a session."""
        return set(filter(self._registry.read().objection, holders))

    def sweep(self) -> None:
        """Remove the unfinished files of a server that was killed."""
        with self._registry.lock:
            sweep(self.folder)

    def identities(self) -> dict[str, str]:
        """Return the identity key of each hospital that has joined, by its name."""
        return {name: member.identity for name, member in self._registry.last_sound().members.items()}

    def keep_note(self, hospital: str, note: NodeNote) -> None:
        """Store what a hospital's node has left with this server."""
        write_whole(self.folder / _NOTES / f"{hospital}.json", note.encoded(), private=True)

    def note_of(self, hospital: str) -> NodeNote | None:
        """Return a node's note, or None if it is lost or damaged. The node's next connection replaces it."""
        try:
            return read_document(NodeNote, self.folder / _NOTES / f"{hospital}.json")
        except UserError:
            return None

    def has_known(self, name: str, identity: str) -> bool:
        """Return whether a hospital has, or has ever had, this identity key."""
        return identity in (self.identities().get(name), *self._registry.last_sound().former.get(name, ()))

    def revoked(self) -> set[str]:
        """Return the names of the hospitals whose enrolment has ended, and that have not joined again."""
        registry = self._registry.last_sound()
        return registry.former.keys() - registry.members.keys()

    def standing(self) -> dict[str, str]:
        """Return the state of each name's enrolment, in words."""
        registry = self._registry.read()
        words = dict.fromkeys(registry.former, "revoked") | dict.fromkeys(registry.invites, "invited")
        for name, member in registry.members.items():
            words[name] = f"{'expired on' if member.holder.has_expired else 'until'} {member.holder.expires:%Y-%m-%d}"
        return words


def _key_of(certificate: x509.Certificate, path: Path) -> ec.EllipticCurvePrivateKey:
    key = load_tls_key(read_stored(path, _FIX), f"The key {path}", _FIX)
    require_pair(key, certificate, f"The key {path}", _FIX)
    return key


def _requested_key(enrolment: Enrolment) -> ec.EllipticCurvePublicKey:
    request = x509.load_pem_x509_csr(enrolment.request.encode())
    key = request.public_key()
    if not (enrolment.is_genuine() and request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey)):
        raise UserError("The request is not properly signed.")
    return key
