"""A node's folder: where each thing lies, and the checks that it passes when it is read.

Several processes use one folder at a time: the running node, its worker, the console and the operator's commands. Three
habits keep them consistent:

- The ledger decides. A file that it names is stored under its own hash, is written before the entry, and is checked
  against that hash whenever it is read. Whoever writes or removes such files holds the lock `approving`.
- A proposed study is stored under its digest, which is its hash too.
- A flag is an empty file that stands for work in progress, and is locked while that work lasts. A full disk still takes
  one, and it outlasts a killed process.
"""

import copy
import hashlib
import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

import psutil
from filelock import FileLock, Timeout

from dopafed_client.boundary.entries import Approval, Decider
from dopafed_client.boundary.file_list import FileList
from dopafed_client.boundary.ledger import Ledger, MarkFile
from dopafed_client.home.credentials import Credentials, Origin
from dopafed_client.home.key_files import read_identity_key, read_patient_key
from dopafed_common.errors import UserError
from dopafed_common.identity.certificates import Address
from dopafed_common.inputs.backbones.files import BACKBONES
from dopafed_common.inputs.machine import Machine
from dopafed_common.places import NODE_FOLDER
from dopafed_common.schema import Document, Name
from dopafed_common.storage import RESTORE, read_document, read_stored, sole_use, write_whole
from dopafed_common.study.plan import MAX_OPEN_STUDIES
from dopafed_common.study.terms import Study

log = logging.getLogger(__name__)

FOLDER = NODE_FOLDER
MEMBERSHIP = "node.json"
IDENTITY_KEY = "identity.key"
TLS_KEY = "tls.key"
SERVERS = "servers"
PATIENT_KEY = "patients-1.key"
LEDGER = "ledger.sqlite"
CACHE = "cache"
POOLS = "public-images"
STATUS = "status.json"
PROBLEMS = "problems"
FAILED_EXCLUSION = ".failed-exclusion"
CATALOGUES, FILE_LISTS, PATIENTS, SKIPPED = "catalogues", "file-lists", "patients", "skipped"
REGISTERS, _PROPOSALS = "exclusions", "proposals"
_FIX_MEMBERSHIP = (
    f"{RESTORE} If there is none, move it away and run `dopafed node join` with a new invitation, or `dopafed node "
    "init` for a SuperNode. That keeps the fingerprint and the ledger."
)
_FIX_CREDENTIALS = (
    f"Restore {MEMBERSHIP} and {TLS_KEY} from a backup. If there is none, ask the researcher to revoke this node and "
    "send a new invitation, and give that to `dopafed node join`."
)
_USES_GPU, _EMBEDDING = "uses-gpu", ".embedding"
_DIGEST = re.compile("[0-9a-f]{64}")
_FLAG_TIMEOUT = 0.02
"""In seconds. Another process may hold a flag's lock for a moment, just to look."""
_NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "afs", "9p", "ceph", "glusterfs", "lustre", "gpfs", "beegfs"),
    *("davfs", "webdav", "sshfs", "s3fs", "gcsfuse", "blobfuse", "blobfuse2", "rclone"),
}


class Membership(Document):
    """A hospital's name at one server, and the certificates with which it connects there."""

    format: Literal[1] = 1
    hospital: Name
    address: Address | None = None
    """This and the next two are None for a node that works only under a Flower SuperNode."""
    authority: str | None = None
    certificate: str | None = None


class NodeFolder:
    """All of a home but its identity key, which the process that does a study's work never reads."""

    def __init__(self, home: Path, decider: Decider | None = None) -> None:
        self.folder = home / FOLDER
        if not (self.folder / MEMBERSHIP).exists() and not (self.folder / LEDGER).exists():
            raise UserError(f"No node has joined in {home}. Run `dopafed node join NAME.invite`, or give --home.")
        self.server_folder = self.folder
        """Where the certificate and the TLS key for one server are. The first server's are in the node's own folder."""
        self.membership = self.stored_membership()
        self.decider = decider
        self.cache = self.folder / CACHE
        self.backbones = self.folder / BACKBONES
        self.mark_file = MarkFile(self.folder / LEDGER)
        self.approving = FileLock(self.folder / "approving.lock")
        """Held by whatever writes or removes the files that the ledger names."""

    def stored_membership(self) -> Membership:
        """Read the membership from the disk again."""
        return read_document(Membership, self.server_folder / MEMBERSHIP, _FIX_MEMBERSHIP)

    def server_folders(self) -> list[Path]:
        """Return the folder of each server's membership, the node's own first."""
        return [self.folder, *sorted(path.parent for path in self.folder.glob(f"{SERVERS}/*/{MEMBERSHIP}"))]

    def facing(self, server_folder: Path) -> Self:
        """Return a view of the same home that has the membership and the credentials for one server."""
        view = copy.copy(self)
        view.server_folder = server_folder
        view.membership = view.stored_membership()
        return view

    def servers(self) -> list[Self]:
        """Return a view of the home for each dopafed server that it has joined."""
        return [view for view in map(self.facing, self.server_folders()) if view.membership.address]

    def machine(self, device: str) -> Machine:
        """Return a machine that computes on `device` and keeps its cache in this home."""
        return Machine(self.cache, device, self.cache / "public", self.backbones)

    def note_device(self, device: str) -> None:
        """Remember whether the node runs on a GPU, so that approvals embed where the node will."""
        with suppress(OSError):
            if device == "cpu":
                (self.folder / _USES_GPU).unlink(missing_ok=True)
            else:
                (self.folder / _USES_GPU).touch()

    def usual_machine(self) -> Machine:
        """Return the machine as the node last ran on it."""
        return self.machine("auto" if (self.folder / _USES_GPU).exists() else "cpu")

    @contextmanager
    def embedding(self) -> Iterator[None]:
        """Keep all features for the length of the block, since an approval is making some that no entry names yet."""
        path = self.folder / f"{secrets.token_hex(8)}{_EMBEDDING}"
        with raised_flag(path):
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    def is_embedding(self) -> bool:
        """Return whether an approval is embedding now. The flags of those that were killed are removed."""
        for path in filter(is_abandoned, self.folder.glob(f"*{_EMBEDDING}")):
            path.unlink(missing_ok=True)
        return any(self.folder.glob(f"*{_EMBEDDING}"))

    def alone(self, patience: float = 1) -> AbstractContextManager[None]:
        """Return the lock of a running node, which raises UserError after `patience` seconds if it is taken."""
        return sole_use(self.folder / "running.lock", f"A node is already running in {self.folder.parent}.", patience)

    def is_running(self) -> bool:
        """Return whether a node is running in this home."""
        try:
            with self.alone(patience=0):
                return False
        except UserError:
            return True

    def credentials(self) -> Credentials:
        """Return the credentials for this view's server. They are checked when they are used."""
        member, key = self.membership, self.server_folder / TLS_KEY
        if member.address is None:
            raise UserError("This node has joined no dopafed server. Run `dopafed node join NAME.invite`.")
        content = read_stored(key, _FIX_CREDENTIALS) if key.exists() else b""
        origin = Origin(member.hospital, str(self.server_folder / MEMBERSHIP), f"The key {key}", _FIX_CREDENTIALS)
        return Credentials(member.address, member.authority or "", member.certificate or "", content, origin)

    def ledger(self) -> Ledger:
        """Open the ledger, which a `with` block closes."""
        return Ledger(self.folder / LEDGER, self.decider, self.mark_file)

    def patient_key(self) -> bytes:
        """Return the key of the hashes that give each patient a pseudonym, a split and a teacher."""
        with FileLock(self.folder / "patients.lock"):
            return read_patient_key(self.folder / PATIENT_KEY, self._has_used_patient_key)

    def _has_used_patient_key(self) -> bool:
        with self.ledger() as ledger:
            return bool(ledger.accounts())

    def failed_exclusions(self) -> list[Path]:
        """Return the flags of the exclusions that were begun and never recorded."""
        return list(filter(is_abandoned, self.folder.glob(f"*{FAILED_EXCLUSION}")))

    def pool_folder(self, digest: str) -> Path:
        """Return the folder for a study's public images."""
        return self.folder / POOLS / digest

    def keep_proposal(self, study: Study, server: str | None = None) -> bool:
        """Store a proposed study for review, or replace a damaged copy. Return whether it was written."""
        path = self._proposal_path(study.digest)
        with suppress(OSError):
            if path.is_file() and path.read_bytes() == study.document:
                return False
        write_whole(path, study.document)
        self._drop_old_proposals(study.digest, server)
        return True

    def _drop_old_proposals(self, newest: str, server: str | None) -> None:
        """Keep a server from filling the disk. Approved studies stay, and so do other servers' proposals."""
        with suppress(Timeout), self.approving.acquire(timeout=0), self.ledger() as ledger:
            # The newest is named because files that were written under a wrong clock can look newer still.
            kept = {newest, *ledger.accounts()}
            waiting = [digest for digest in self.proposal_digests() if digest not in kept]
            waiting = [digest for digest in waiting if self.proposer(digest) in (None, server)]
            for digest in waiting[: 1 - MAX_OPEN_STUDIES]:
                for suffix in (".json", ".read", ".server", ".withdrawn"):
                    self._proposal_path(digest, suffix).unlink(missing_ok=True)

    def mark_withdrawn(self, digest: str) -> None:
        """Note that a proposal's researcher has withdrawn it.

        A server asks for this, so it waits for no lock, which would show how long the operator's commands take.
        """
        if self._proposal_path(digest).is_file():
            write_whole(self._proposal_path(digest, ".withdrawn"), b"")

    def is_withdrawn(self, digest: str) -> bool:
        """Return whether a proposal's researcher has withdrawn it."""
        return self._proposal_path(digest, ".withdrawn").exists()

    def keep_proposer(self, digest: str, server: str) -> None:
        """Note which server offered a study first. `server` is the name of that server's folder."""
        if self.proposer(digest) is None:
            with suppress(OSError):  # The next offer tries again.
                write_whole(self._proposal_path(digest, ".server"), server.encode())

    def proposer(self, digest: str) -> str | None:
        """Return the folder's name of the server that offered a study, or None if it is unknown or was left."""
        with suppress(OSError):
            server = self._proposal_path(digest, ".server").read_text(errors="replace")
            if any(folder.name == server for folder in self.server_folders()):
                return server
        return None

    def mark_read(self, digest: str) -> None:
        """Note that somebody has been shown a study's review."""
        with suppress(OSError):  # A home that cannot be written can still be reviewed.
            self._proposal_path(digest, ".read").touch()

    def is_read(self, digest: str) -> bool:
        """Return whether somebody has been shown a study's review."""
        return self._proposal_path(digest, ".read").exists()

    def _proposal_path(self, digest: str, suffix: str = ".json") -> Path:
        return self.folder / _PROPOSALS / f"{digest}{suffix}"

    def proposal_digests(self) -> list[str]:
        """Return the digests of the stored proposals, oldest first, whether or not they can be read."""
        times = {}
        for path in self.folder.glob(f"{_PROPOSALS}/*.json"):
            with suppress(FileNotFoundError):  # A running node may drop it meanwhile.
                if _DIGEST.fullmatch(path.stem) and path.is_file():
                    times[path.stem] = path.stat().st_mtime_ns
        return sorted(times, key=times.__getitem__)

    def proposals(self) -> list[Study]:
        """Return the stored proposals that can be read, oldest first. The others are named in the log."""
        studies = []
        for digest in self.proposal_digests():
            try:
                studies.append(self.proposal(digest))
            except UserError as error:
                log.warning("%s", error)
        return studies

    def proposal(self, digest: str) -> Study:
        """Return the proposed study that has this whole digest."""
        # No abbreviations: a server could search for two studies whose digests start alike.
        digest = digest.strip().lower()
        path = self._proposal_path(digest)
        if not _DIGEST.fullmatch(digest) or not path.is_file():
            raise UserError("No proposed study has that digest. Copy all 64 characters from `dopafed node review`.")
        fix = f"A running node replaces it when the server offers that study again. Otherwise: {RESTORE}"
        return Study.read(self.stored(_PROPOSALS, digest, fix), str(path))

    def stored_path(self, folder: str, sha256: str) -> Path:
        """Return the path of the file that is named by a hash, in one of the home's folders."""
        return self.folder / folder / f"{sha256}.json"

    def stored(self, folder: str, sha256: str, fix: str = RESTORE) -> bytes:
        """Return the content of a file that is named by its hash. If it is damaged, the error advises `fix`."""
        path = self.stored_path(folder, sha256)
        content = read_stored(path, fix)
        if hashlib.sha256(content).hexdigest() != sha256:
            raise UserError(f"{path} has been altered: it no longer has the hash that it is named after. {fix}")
        return content

    def keep(self, folder: str, content: bytes) -> str:
        """Store a file that the ledger is about to name, and return its hash."""
        sha256 = hashlib.sha256(content).hexdigest()
        write_whole(self.stored_path(folder, sha256), content, private=True)
        return sha256

    def file_list(self, approval: Approval) -> FileList:
        """Return the files that an approval covers."""
        fix = "Restore that file from a copy of the home, or withdraw from its study."
        return FileList.read(self.stored(FILE_LISTS, approval.files, fix), f"The list of files of {approval.study}")

    def keep_file_list(self, files: FileList) -> str:
        """Store a list of approved files, and return its hash."""
        return self.keep(FILE_LISTS, files.encoded())

    def run_folder(self, study: Study) -> Path:
        """Return the folder for a finished study's model and report."""
        return self.folder / "runs" / f"{study.terms.name}-{study.digest[:12]}"


class NodeHome(NodeFolder):
    """A node's folder together with its identity key."""

    def __init__(self, home: Path, decider: Decider | None = None) -> None:
        """Open a home. The decisions that are made through this object carry the name of `decider`."""
        super().__init__(home, decider)
        self.identity = read_identity_key(self.folder / IDENTITY_KEY)


@contextmanager
def raised_flag(path: Path) -> Iterator[None]:
    """Make a flag, and hold its lock for the length of the block. The file stays until somebody removes it."""
    with _holding(path):
        path.touch()
        yield


def is_abandoned(path: Path) -> bool:
    """Return whether a flag is there and no process holds it."""
    try:
        with _holding(path):
            return path.exists()
    except Timeout:
        return False
    except OSError:  # The folder cannot be written, so nobody can be at work in it.
        return True


@contextmanager
def _holding(path: Path) -> Iterator[None]:
    lock = path.with_name(f"{path.name}.lock")
    with FileLock(lock).acquire(timeout=_FLAG_TIMEOUT, poll_interval=_FLAG_TIMEOUT / 10):
        try:
            yield
        finally:
            if not path.exists():
                lock.unlink(missing_ok=True)


def network_disk(folder: Path) -> str | None:
    """Say what is wrong if the folder is on a network file system, or else return None."""
    place = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
    # Of two mounts at one place, the later hides the earlier.
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    if kind.removeprefix("fuse.") not in _NETWORK_FILE_SYSTEMS:
        return None
    return (
        f"{folder} is on a network file system ({kind}), where the ledger's locks and writes cannot be trusted. "
        "Keep the home on a local disk. The data may stay where it is."
    )
