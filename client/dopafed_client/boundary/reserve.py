"""Holding the memory and the disk that a full dataset would take, so that running out tells nothing of the patients."""

import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dopafed_client.boundary.blanks import blank_input, is_whole_scan
from dopafed_client.boundary.pacing import Capacity
from dopafed_common.errors import RunError
from dopafed_common.inputs.kinds import Input
from dopafed_common.inputs.reader import MAX_IN_MEMORY
from dopafed_common.storage import private_folder

_BYTES_A_RECORD = 2048
_MEGABYTE = 2**20


class Reserve:
    """It takes room for a full dataset, and then gives the study's real examples their share of that."""

    def __init__(self, kinds: Sequence[Input], capacity: Capacity, folder: Path | None) -> None:
        self._memory_size, self._disk_size = _BYTES_A_RECORD * capacity.files, 0
        for kind in kinds:
            size = _held_bytes(kind, capacity)
            if len(kind.shape) == 1:  # Features stay in memory, and a head keeps what its fixed layers make of them.
                self._memory_size += 2 * size
                continue
            self._memory_size += min(size, MAX_IN_MEMORY)
            if size > MAX_IN_MEMORY or is_whole_scan(kind):
                self._disk_size += size
        self._file = tempfile.TemporaryFile(dir=folder and private_folder(folder))  # noqa: SIM115
        try:
            _allocate(self._file.fileno(), self._disk_size)
            self._memory = [np.ones(_MEGABYTE, np.uint8) for _ in range(self._memory_size // _MEGABYTE)]
        except (OSError, MemoryError):
            self._file.close()
            raise RunError(
                f"This machine lacks the {self._memory_size // _MEGABYTE:,} MB of memory or the "
                f"{self._disk_size // _MEGABYTE:,} MB of disk in {folder} that the study would take at the dataset's "
                "capacity, so the node waits."
            ) from None

    def give_up(self, share: float) -> None:
        kept = max(0.0, 1 - share)
        del self._memory[int(kept * len(self._memory)) :]
        self._file.truncate(int(kept * self._disk_size))

    def __del__(self) -> None:
        self._file.close()


def require_room_in_cache(size: int, folder: Path) -> None:
    """Raise RunError unless the disk could take a full dataset's features."""
    if shutil.disk_usage(private_folder(folder)).free < size:
        raise RunError(
            f"The study's features may take {size // _MEGABYTE:,} MB at the dataset's capacity, and the disk of "
            f"{folder} lacks that room."
        )


def _held_bytes(kind: Input, capacity: Capacity) -> int:
    if is_whole_scan(kind):
        return 4 * (math.prod(kind.shape) + 3 * kind.image_size**2) * capacity.instances(kind)
    return blank_input(kind).nbytes * capacity.examples(kind.per)


def _allocate(descriptor: int, size: int) -> None:
    if size and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
        return
    for _ in range(size // _MEGABYTE):
        os.write(descriptor, bytes(_MEGABYTE))
