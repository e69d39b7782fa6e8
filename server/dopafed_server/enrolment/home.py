"""The server's folder: its address and keys, open invitations, and the hospitals that have joined."""

from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from filelock import FileLock

from dopafed_common.errors import UserError
from dopafed_common.identity.invite import Invite
from dopafed_common.identity.keys import Enrolment, private_pem
from dopafed_common.schema import NAME_RULE, Document, Hex32, Name, is_name
from dopafed_common.storage import private_folder, write_whole
from dopafed_common.wire.address import Address, is_loopback, split_address
from dopafed_server.enrolment.authority import Authority, Holder, Role, new_key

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


class _Member(Document):
    identity: Hex32
    certificate: str


class _Registry(Document):
    format: Literal[1] = 1
    invites: dict[Name, str]
    """The serial number of each name's newest invitation. Older ones are void."""
    members: dict[Name, _Member]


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

    def invite(self, name: str, folder: Path) -> Path:
        """Write NAME.invite into `folder`."""
        if not is_name(name):
            raise UserError(f"A hospital's name {NAME_RULE}; {name!r} is not.")
        key = new_key()
        certificate = self._authority.issue(Role.INVITE, name, key.public_key())
        invite = Invite(
            hospital=name,
            address=self.settings.address,
            authority=self.settings.authority,
            certificate=certificate.decode(),
            key=private_pem(key).decode(),
        )
        path = folder / f"{name}.invite"
        with self._lock:
            registry = self._registry()
            if name in registry.members:
                raise UserError(f"The hospital {name} has already joined. A new node needs a new name.")
            write_whole(path, invite.encoded(), private=True)
            registry.invites[name] = Holder.of(certificate).serial
            write_whole(self._registry_path, registry.encoded())
        return path

    def enrol(self, invitee: Holder, enrolment: Enrolment) -> bytes:
        """Trade an invitation for a certificate, once. Asking again with the same identity gives the same one."""
        request = x509.load_pem_x509_csr(enrolment.request.encode())
        key = request.public_key()
        if not (enrolment.is_genuine() and request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey)):
            raise UserError("The request is not properly signed.")
        with self._lock:
            registry = self._registry()
            if invitee.role != Role.INVITE or registry.invites.get(invitee.name) != invitee.serial:
                raise UserError("It has been replaced by a newer one. Ask the researcher for that.")
            if invitee.name not in registry.members:
                if any(member.identity == enrolment.identity for member in registry.members.values()):
                    raise UserError("This node's identity key has already joined under another name.")
                certificate = self._authority.issue(Role.HOSPITAL, invitee.name, key).decode()
                registry.members[invitee.name] = _Member(identity=enrolment.identity, certificate=certificate)
                write_whole(self._registry_path, registry.encoded())
            member = registry.members[invitee.name]
        if member.identity != enrolment.identity:
            raise UserError("It has already been used. If not by your hospital, tell the researcher at once.")
        return member.certificate.encode()

    def is_member(self, holder: Holder) -> bool:
        member = self._registry().members.get(holder.name)
        return member is not None and Holder.of(member.certificate.encode()) == holder

    def identities(self) -> dict[str, str]:
        return {name: member.identity for name, member in self._registry().members.items()}

    def _registry(self) -> _Registry:
        if not self._registry_path.exists():
            return _Registry(invites={}, members={})
        return _Registry.checked(self._registry_path.read_bytes(), str(self._registry_path))
