"""Which records make a patient, and each patient's split and teacher.

The split and the teacher come from a keyed hash of the patient's own identity, so one more patient moves nobody else.
"""

import hmac
from collections import defaultdict
from collections.abc import Iterable

from dopafed_common.privacy.stage import Unit


def grouped(patients: Iterable[str | None], unit: Unit) -> list[list[int]]:
    """Return the indices of each protected unit's examples, given each example's patient."""
    groups: dict[str | int | None, list[int]] = defaultdict(list)
    for place, patient in enumerate(patients):
        groups[patient if unit == "patient" else place].append(place)
    return list(groups.values())


def draw(key: bytes, identity: str) -> float:
    """Return a pseudorandom number in [0, 1) that follows from the key and the identity."""
    return (_keyed_hash(key, identity) >> 208) / 2**48


def is_held_out(identity: str, key: bytes, share: float) -> bool:
    """Return whether this patient is among the `share` of patients who are held out."""
    return draw(key, f"split {identity}") < share


def teacher_of(identity: str, key: bytes, teachers: int) -> int:
    """Return the number of this patient's teacher."""
    return _keyed_hash(key, f"teacher {identity}") % teachers


def _keyed_hash(key: bytes, text: str) -> int:
    """Return an HMAC. Hospitals' splits and teachers last from study to study, so this must never change."""
    return int.from_bytes(hmac.digest(key, text.encode(), "sha256"))
