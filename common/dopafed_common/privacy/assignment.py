"""Who is a patient, and where chance puts them. It depends on no other patient, so one more moves nobody else."""

import hmac
from collections import defaultdict
from collections.abc import Iterable

from dopafed_common.privacy.stage import Unit


def grouped(patients: Iterable[str | None], unit: Unit) -> list[list[int]]:
    """From each image's patient, the places of each protected unit's images."""
    groups: dict[str | int | None, list[int]] = defaultdict(list)
    for place, patient in enumerate(patients):
        groups[patient if unit == "patient" else place].append(place)
    return list(groups.values())


def draw(key: bytes, identity: str) -> float:
    """A number in [0, 1)."""
    return (_keyed_hash(key, identity) >> 208) / 2**48


def is_held_out(identity: str, key: bytes, share: float) -> bool:
    return draw(key, f"split {identity}") < share


def teacher_of(identity: str, key: bytes, teachers: int) -> int:
    return _keyed_hash(key, f"teacher {identity}") % teachers


def _keyed_hash(key: bytes, text: str) -> int:
    """Hospitals' splits and teachers last from study to study, so this must never change."""
    return int.from_bytes(hmac.digest(key, text.encode(), "sha256"))
