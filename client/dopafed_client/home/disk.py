"""Whether a home lies on a disk that the ledger can rely on."""

from pathlib import Path

import psutil

_NETWORK = {
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "smbfs",
    "afpfs",
    "afs",
    "9p",
    "ceph",
    "glusterfs",
    "lustre",
    "gpfs",
    "beegfs",
}
_NETWORK |= {"davfs", "webdav", "sshfs", "s3fs", "gcsfuse", "blobfuse", "blobfuse2", "rclone"}


def network_disk(folder: Path) -> str | None:
    """What is wrong, if the folder is on a network file system."""
    place = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
    # Of two mounts at one place, the later hides the earlier.
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    if kind.removeprefix("fuse.") not in _NETWORK:
        return None
    return (
        f"{folder} is on a network file system ({kind}), where the ledger's locks and writes cannot be trusted. "
        "Keep the home on a local disk. The data may stay where it is."
    )
