"""The server's folder: its address and keys, open invitations, and the hospitals that have joined."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from filelock import FileLock

from dopafed_common.errors import UserError
from dopafed_common.identity.invite import Invite
from dopafed_common.identity.keys import Enrolment, private_pem
from dopafed_common.schema import NAME_RULE, Document, is_name
from dopafed_common.storage import private_folder, sweep, write_whole
from dopafed_common.wire.address import Address, is_loopback, split_address
from dopafed_server.enrolment.authority import Authority, Holder, Role, new_key
from dopafed_server.enrolment.registry import Member, Registry

_FOLDER = "server"
_SETTINGS = "server.json"
_AUTHORITY_KEY = "authority.key"
_TLS_KEY = "tls.key"


class _Addresses(Document):
    address: Address
    listen: Address | None


class Settings(Document):
    format: Literal[1] = 1
    address: Address
    listen: Address
    authority: str
    certificate: str


class ServerHome:
    def __init__(self, home: Path) -> None:
        self.folder = home / _FOLDER
        path = self.folder / _SETTINGS
        if not path.is_file():
            raise UserError(f"There is no server in {home}. Run `dopafed server init`, or give --home.")
        self.settings = Settings.checked(path.read_bytes(), str(path))
        self.tls_key = (self.folder / _TLS_KEY).read_bytes()
        self.cache = self.folder / "cache"
        key = load_pem_private_key((self.folder / _AUTHORITY_KEY).read_bytes(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._authority = Authority(key)
        self._registry_path = self.folder / "hospitals.json"
        self._lock = FileLock(self.folder / "hospitals.lock")

    @classmethod
    def create(cls, home: Path, address: str, listen: str | None) -> "ServerHome":
        _Addresses.checked({"address": address, "listen": listen}, "The server's address")
        folder = private_folder(home / _FOLDER)
        if (folder / _SETTINGS).exists():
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
        """Write NAME.invite into `folder`."""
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
        with self._changing() as registry:
            if (member := registry.members.get(name)) and not member.holder.has_expired:
                raise UserError(f"The hospital {name} has already joined. To replace its node, first revoke it.")
            write_whole(path, invite.encoded(), private=True)
            registry.remove(name)
            registry.invites[name] = Holder.of(certificate).serial
        return path

    def check_invitation(self, invitee: Holder) -> None:
        serial = self._registry().invites.get(invitee.name)
        if invitee.role != Role.INVITE or serial is None:
            raise UserError("It has been revoked. Ask the researcher for a new one.")
        if serial != invitee.serial:
            raise UserError("It has been replaced by a newer one. Ask the researcher for that.")

    def enrol(self, invitee: Holder, enrolment: Enrolment) -> bytes:
        """Trade an invitation for a certificate, once. Asking again with the same identity gives the same one."""
        key = _requested_key(enrolment)
        with self._changing() as registry:
            self.check_invitation(invitee)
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
        key = _requested_key(enrolment)
        with self._changing() as registry:
            if objection := self.objection(holder):
                raise UserError(objection)
            if registry.members[holder.name].identity != enrolment.identity:
                raise UserError("The request is not signed by this hospital's identity key.")
            certificate = self._authority.issue(Role.HOSPITAL, holder.name, key)
            registry.members[holder.name] = Member(
                identity=enrolment.identity, certificate=certificate.decode(), earlier=holder.serial
            )
        return certificate

    def revoke(self, name: str) -> None:
        """End a hospital's enrolment, or void its invitation."""
        with self._changing() as registry:
            if name not in (known := sorted(registry.invites.keys() | registry.members.keys())):
                raise UserError(f"{name!r} is neither invited nor enrolled. These are: {', '.join(known) or 'nobody'}.")
            registry.remove(name)

    def objection(self, holder: Holder) -> str | None:
        """Why this certificate opens no session, if it does not."""
        return self._registry().objection(holder)

    def unwelcome(self, holders: Iterable[Holder]) -> set[Holder]:
        return set(filter(self._registry().objection, holders))

    def sweep(self) -> None:
        """For a server that starts after one that was killed."""
        with self._lock:
            sweep(self.folder)

    def identities(self) -> dict[str, str]:
        return {name: member.identity for name, member in self._registry().members.items()}

    def has_known(self, name: str, identity: str) -> bool:
        return identity in (self.identities().get(name), *self._registry().former.get(name, ()))

    def revoked(self) -> set[str]:
        registry = self._registry()
        return registry.former.keys() - registry.members.keys()

    def standing(self) -> dict[str, str]:
        """Each name's enrolment, in words."""
        registry = self._registry()
        words = dict.fromkeys(registry.former, "revoked") | dict.fromkeys(registry.invites, "invited")
        for name, member in registry.members.items():
            words[name] = f"{'expired on' if member.holder.has_expired else 'until'} {member.holder.expires:%Y-%m-%d}"
        return words

    def _registry(self) -> Registry:
        """A running server asks often, so it is parsed only when it has changed. Do not alter it."""
        content = self._registry_path.read_bytes() if self._registry_path.exists() else None
        return _parsed(content, self._registry_path)

    @contextmanager
    def _changing(self) -> Iterator[Registry]:
        with self._lock:
            registry = self._registry().model_copy(deep=True)
            yield registry
            write_whole(self._registry_path, registry.encoded(), private=True)


@functools.lru_cache(maxsize=4)
def _parsed(content: bytes | None, path: Path) -> Registry:
    return Registry(invites={}, members={}) if content is None else Registry.checked(content, str(path))


def _requested_key(enrolment: Enrolment) -> ec.EllipticCurvePublicKey:
    request = x509.load_pem_x509_csr(enrolment.request.encode())
    key = request.public_key()
    if not (enrolment.is_genuine() and request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey)):
        raise UserError("The request is not properly signed.")
    return key
