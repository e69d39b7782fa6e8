"""The one way in which anything that depends on patients leaves a hospital."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

from dopafed_client.boundary.entries import Release
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.roster import Agreement
from dopafed_client.boundary.walk import Walk, vectors_of
from dopafed_common.errors import UserError
from dopafed_common.privacy.integers import clipped_sum, share_variance
from dopafed_common.privacy.noise import discrete_gaussian
from dopafed_common.privacy.stream import fresh_stream, poisson_sample
from dopafed_common.stages.table import STAGES
from dopafed_common.wire.messages import Refusal, Refused, Round


def release(
    request: Round,
    query: bytes,
    agreement: Agreement,
    walks: Mapping[str, Walk],
    ledger: Ledger,
    exclusions: int = 0,
    window: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> bytes:
    """Answer one round with masked, noisy integers. `exclusions` is how many of the ledger's the walks have obeyed.

    Every refusal comes before any patient's data is touched. From then on the round is spent, however it ends.
    All work on patients is done inside `window`, which hides how long it takes.
    """
    study = agreement.study
    ledger.check_round(study.digest, request.stage, request.number)
    stage = study.terms.stage(request.stage)
    trusted = agreement.accept(request.roster, ledger.trusted().values())
    walk = walks[stage.name]
    try:
        walk.take_query(query)
    except (UserError, ValueError):
        raise Refused(Refusal.MALFORMED) from None

    ledger.begin_round(study.digest, stage.name, request.number)
    try:
        stream = fresh_stream()
        with window():
            chosen = poisson_sample(walk.size, stage.sampling_rate, stream)
            total = clipped_sum(vectors_of(walk, chosen), stage, STAGES[stage.name].neighbours)
        variance = share_variance(stage, trusted, study.terms.privacy.colluders)
        total += discrete_gaussian(variance, stage.dimension, stream)
        reply = agreement.masker.mask(total, round_context(request, query)).astype("<u8", copy=False).tobytes()

        sha256 = hashlib.sha256(reply).hexdigest()
        ledger.record(
            Release(
                digest=study.digest,
                stage=stage.name,
                round=request.number,
                hospitals=len(request.roster),
                trusted=trusted,
                sha256=sha256,
                exclusions=exclusions,
            )
        )
    except Exception:
        ledger.record_failure()
        raise
    return reply


def round_context(request: Round, query: bytes) -> bytes:
    """All that a hospital was told: the study, the stage, the round, the hospitals with their keys, and the query."""
    return hashlib.sha256(request.model_dump_json().encode()).digest() + hashlib.sha256(query).digest()
