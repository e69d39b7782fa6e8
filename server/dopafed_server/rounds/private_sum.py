"""One round: the same query to every ready hospital, and the sum in which their masks cancel."""

import logging

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid
from numpy.typing import NDArray

from dopafed_common.errors import UserError
from dopafed_common.identity.keys import SignedKey
from dopafed_common.privacy.integers import decode
from dopafed_common.privacy.stage import Stage
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import ROUND, Refusal, Round, pack, unpack
from dopafed_server.rounds.attendance import why_not

log = logging.getLogger(__name__)


class SpentBefore(Exception):
    """Most of the hospitals say that the round is past. A minority could say so only to use up the rounds."""


def private_sum(
    grid: Grid, study: Study, stage: Stage, number: int, query: bytes, ready: dict[int, SignedKey], timeout: float
) -> tuple[NDArray[np.float64] | None, dict[int, str]]:
    """The noisy sum, or None if the round is lost; and the nodes that failed, with the reason."""
    content = pack(Round(digest=study.digest, stage=stage.name, number=number, roster=list(ready.values())), query)
    requests = [Message(content, node, ROUND) for node in ready]
    replies = {reply.metadata.src_node_id: reply for reply in grid.send_and_receive(requests, timeout=timeout)}

    masked = np.zeros(stage.dimension, dtype=np.uint64)
    failed = {}
    for node in ready:
        reply = replies.pop(node, None)
        if len(payload := _payload(reply)) == masked.nbytes:
            masked += np.frombuffer(payload, dtype="<u8")
        else:
            failed[node] = why_not(reply)
    if 2 * list(failed.values()).count(Refusal.ROUND_NOT_OPEN.words) > len(ready):
        raise SpentBefore
    total = None if failed else decode(masked, stage, len(ready), study.terms.privacy.colluders)
    if total is None:
        cause = ", ".join(f"{ready[node].hospital} ({reason})" for node, reason in failed.items())
        log.warning("Round %d of %s is lost: %s.", number, stage.name, cause or "the sum is out of range")
    return total, failed


def _payload(reply: Message | None) -> bytes:
    try:
        return unpack(reply.content)[1] if reply and reply.has_content() else b""
    except UserError:
        return b""
