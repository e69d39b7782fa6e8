"""A node's folder."""

import hashlib
import re
import secrets
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from filelock import FileLock, Timeout

from dopafed_client.consent.entries import Approval
from dopafed_client.consent.file_list import FileList
from dopafed_client.consent.ledger import Ledger
from dopafed_client.node.channel import Credentials
from dopafed_common.errors import UserError
from dopafed_common.models.backbone_files import BACKBONES
from dopafed_common.models.machine import Machine
from dopafed_common.schema import Document, Name
from dopafed_common.storage import sole_use, write_whole
from dopafed_common.study.frozen import Study
from dopafed_common.wire.address import Address

FOLDER = "node"
MEMBERSHIP = "node.json"
IDENTITY_KEY = "identity.key"
TLS_KEY = "tls.key"
PATIENT_KEY = "patients-1.key"
LEDGER = "ledger.sqlite"
_MOST_WAITING = 20


class Membership(Document):
    format: Literal[1] = 1
    hospital: Name
    address: Address | None = None
    """None, like the two below, for a node that works only under a Flower SuperNode."""
    authority: str | None = None
    certificate: str | None = None


def read_identity(folder: Path) -> Ed25519PrivateKey:
    key = load_pem_private_key((folder / IDENTITY_KEY).read_bytes(), None)
    if not isinstance(key, Ed25519PrivateKey):
        raise UserError(f"{folder / IDENTITY_KEY} is not an Ed25519 key.")
    return key


class NodeHome:
    def __init__(self, home: Path) -> None:
        self.folder = home / FOLDER
        path = self.folder / MEMBERSHIP
        if not path.is_file():
            raise UserError(f"No node has joined in {home}. Run `dopafed node join NAME.invite`, or give --home.")
        self.membership = Membership.checked(path.read_bytes(), str(path))
        self.identity = read_identity(self.folder)
        self.backbones = self.folder / BACKBONES
        self.approving = FileLock(self.folder / "approving.lock")

    def machine(self, device: str) -> Machine:
        cache = self.folder / "cache"
        return Machine(cache, device, cache / "public", self.backbones)

    def alone(self, patience: float = 1) -> AbstractContextManager[None]:
        return sole_use(self.folder / "running.lock", f"A node is already running in {self.folder.parent}.", patience)

    def credentials(self) -> Credentials:
        member, key = self.membership, self.folder / TLS_KEY
        if member.address is None:
            raise UserError("This node has joined no dopafed server. Run `dopafed node join NAME.invite`.")
        content = key.read_bytes() if key.exists() else b""
        return Credentials(member.address, member.authority or "", member.certificate or "", content)

    def ledger(self) -> Ledger:
        return Ledger(self.folder / LEDGER)

    def patient_key(self) -> bytes:
        """The key of the hash that gives each patient their split and their teacher. It is made at its first use."""
        path = self.folder / PATIENT_KEY
        with FileLock(self.folder / "patients.lock"):
            if not path.exists():
                write_whole(path, secrets.token_bytes(32), private=True)
        return path.read_bytes()

    def pool_folder(self, digest: str) -> Path:
        return self.folder / "public-images" / digest

    def keep_proposal(self, study: Study) -> bool:
        """Store a proposed study for review. Returns whether it is new."""
        path = self.folder / "proposals" / f"{study.digest}.json"
        if new := not path.exists():
            write_whole(path, study.document)
            self._drop_old_proposals()
        return new

    def _drop_old_proposals(self) -> None:
        """So that a server cannot fill the disk. Any that has ever been approved stays."""
        with suppress(Timeout), self.approving.acquire(timeout=0), closing(self.ledger()) as ledger:
            waiting = [path for path in self._proposal_paths() if path.stem not in ledger.accounts()]
            for path in waiting[:-_MOST_WAITING]:
                path.unlink()

    def _proposal_paths(self) -> list[Path]:
        return sorted(self.folder.glob("proposals/*.json"), key=lambda path: path.stat().st_mtime_ns)

    def proposals(self) -> list[Study]:
        return [self.proposal(path.stem) for path in self._proposal_paths()]

    def proposal(self, digest: str) -> Study:
        # No abbreviations: a server could search for two studies whose digests start alike.
        digest = digest.strip().lower()
        path = self.folder / "proposals" / f"{digest}.json"
        if not re.fullmatch("[0-9a-f]{64}", digest) or not path.is_file():
            raise UserError("No proposed study has that digest. Copy all 64 characters from `dopafed node review`.")
        return Study.read(_unaltered(path, digest), str(path))

    def file_list_path(self, sha256: str) -> Path:
        return self.folder / "file-lists" / f"{sha256}.json"

    def file_list(self, approval: Approval) -> FileList:
        path = self.file_list_path(approval.files)
        return FileList.read(_unaltered(path, approval.files), str(path))

    def run_folder(self, study: Study) -> Path:
        return self.folder / "runs" / f"{study.terms.name}-{study.digest[:12]}"


def _unaltered(path: Path, sha256: str) -> bytes:
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{path} has been altered: it no longer has the hash that it is named after.")
    return content
