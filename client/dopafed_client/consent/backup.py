"""`node backup`: a home as one tar file, consistent even while the node runs. It holds no id, file name or feature."""

import tarfile
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from dopafed_client.boundary.chain import Chain
from dopafed_client.boundary.entries import Restored
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.catalogue.patients import read_index, require_participants
from dopafed_client.catalogue.upgrade import upgrade_home
from dopafed_client.home.folder import CACHE, CATALOGUES, FILE_LISTS, FOLDER, LEDGER, POOLS, SKIPPED, STATUS, NodeHome
from dopafed_client.home.purge import locked, purge
from dopafed_client.home.register import read_register
from dopafed_common.errors import UserError
from dopafed_common.storage import writing_whole

# A restore closes the open studies, and `node update` makes the catalogues again.
_LEFT_OUT = (CACHE, CATALOGUES, FILE_LISTS, POOLS, SKIPPED, STATUS)


def save_backup(home: NodeHome, file: Path) -> int:
    if file.exists():
        raise UserError(f"{file} exists already. Give each backup a name of its own.")
    if file.resolve().is_relative_to(home.folder.resolve()):
        raise UserError(f"A backup inside {home.folder} would be lost with it. Choose another place.")
    with writing_whole(file, private=True) as output:
        return write_backup(home, output)


def write_backup(home: NodeHome, output: BinaryIO) -> int:
    """Returns how many entries the ledger had.

    The copy of the ledger ends with the entry that says that it was restored. So whoever restores it cannot forget to
    say so, which would let the same budget be spent twice.
    """
    with locked(home) as original, tempfile.TemporaryDirectory(dir=home.folder, prefix=".backup") as scratch:
        upgrade_home(home, original)
        purge(home, original)
        with closing(Chain(home.folder / LEDGER)) as chain:
            chain.copy_to(copy := Path(scratch) / LEDGER)
        with closing(Ledger(copy)) as ledger:
            length, _ = ledger.head()
            _require_whole(home, ledger)
            ledger.record(Restored())
        with tarfile.open(fileobj=output, mode="w|gz", dereference=True) as archive:
            archive.add(home.folder, FOLDER, recursive=False)
            archive.add(copy, f"{FOLDER}/{LEDGER}")
            for path in sorted(home.folder.iterdir()):
                if path.name not in _LEFT_OUT and not path.name.startswith(LEDGER):
                    _add(archive, path, f"{FOLDER}/{path.name}")
    return length


def _require_whole(home: NodeHome, ledger: Ledger) -> None:
    """A backup of a damaged home could displace the last sound one."""
    read_register(home, ledger.exclusions())
    for digest in ledger.accounts():
        home.proposal(digest)
    for name in ledger.datasets():
        read_index(home, ledger, name)
        require_participants(home, ledger, name)


def _add(archive: tarfile.TarFile, path: Path, name: str) -> None:
    if path.name.startswith(".") or path.suffix == ".lock":
        return
    with suppress(FileNotFoundError):  # A running node drops old proposals.
        if path.is_dir():
            archive.add(path, name, recursive=False)
            for inner in sorted(path.iterdir()):
                _add(archive, inner, f"{name}/{inner.name}")
        else:
            with path.open("rb") as file:  # The size comes from the open file, which a running node may replace.
                archive.addfile(archive.gettarinfo(arcname=name, fileobj=file), file)
