"""One round: the same query to every ready hospital, and the sum in which their masks cancel."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray

from dopafed_common.errors import UserError
from dopafed_common.identity.keys import SignedKey
from dopafed_common.privacy.integers import MAX_PATIENTS, decode
from dopafed_common.privacy.stage import Stage
from dopafed_common.study.guarantee import noise_factor, noise_of_mean
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import Refusal, Round, Share, pack, unpack
from dopafed_server.rounds.attendance import Attendance, why_not

log = logging.getLogger(__name__)

MaxPatients = Callable[[NDArray[np.float64], float, set[str]], float]
"""How many patients or teachers can be behind a sum at most, given the sum, its noise and its hospitals."""


class SpentBefore(Exception):
    """Most of the hospitals say that the round is past. A minority could say so only to use up the rounds."""


class NoisySum(NamedTuple):
    """A round's sum, and its noise as a multiple of what hospitals add when each has the others' cards."""

    total: NDArray[np.float64]
    noise_factor: float


def private_sum(
    attendance: Attendance,
    study: Study,
    stage: Stage,
    number: int,
    query: bytes,
    ready: dict[int, SignedKey],
    max_patients: MaxPatients,
) -> tuple[NoisySum | None, dict[int, str]]:
    """Ask one round. Return the noisy sum, or None if the round is lost; and the reason for each node that failed."""
    content = pack(Round(digest=study.digest, stage=stage.name, number=number, roster=list(ready.values())), query)
    replies = attendance.ask_round(ready, content)

    masked = np.zeros(stage.dimension, dtype=np.uint64)
    failed, trusted = {}, []
    for node in ready:
        reply = replies.pop(node)
        count, payload = _read(reply)
        if len(payload) == masked.nbytes and count <= len(ready):
            masked += np.frombuffer(payload, dtype="<u8")
            trusted.append(count)
        else:
            failed[node] = why_not(reply)
    if 2 * list(failed.values()).count(Refusal.ROUND_NOT_OPEN.words) > len(ready):
        raise SpentBefore
    if failed:
        cause = ", ".join(f"{ready[node].hospital} ({reason})" for node, reason in failed.items())
    else:
        total, factor = decode(masked, stage), noise_factor(trusted, study.terms.privacy.colluders)
        noise = noise_of_mean(study.terms, stage, [len(ready)], [factor])
        patients = min(max_patients(total, noise, {key.hospital for key in ready.values()}), len(ready) * MAX_PATIENTS)
        if np.linalg.norm(total) <= _longest_sum(stage, patients, noise):
            return NoisySum(total, factor), {}
        cause = "the sum is larger than the patients and the noise can explain"
    log.warning("Round %d of %s is lost: %s.", number, stage.name, cause)
    return None, failed


def _longest_sum(stage: Stage, patients: float, noise: float) -> float:
    """Return the largest L2 norm that the sampled patients and the noise can give a sum.

    An honest sum exceeds it with a probability below 1e-20, by Bernstein's inequality and the Gaussian's concentration.
    The noise is scaled to a sensitivity that is wider than the bound, for rounding, and by less than a tenth.
    """
    expected = stage.sampling_rate * patients
    sampled = min(patients, expected + 10 * math.sqrt(expected) + 50)
    return 1.1 * (stage.bound * sampled + noise * (math.sqrt(stage.dimension) + 10))


def _read(reply: Message | None) -> tuple[int, bytes]:
    """Return how many hospitals the sender trusted, and its masked integers."""
    with suppress(UserError):
        if reply and reply.has_content():
            header, payload = unpack(reply.content)
            return Share.checked(header, "The share").trusted, payload
    return 0, b""
