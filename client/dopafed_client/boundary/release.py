"""The one way in which anything that depends on patients leaves a hospital.

`release` answers one round in five steps:

- The ledger must have the round open, and the `Agreement` must accept the round's hospitals. No patient is read yet.
- The ledger notes that the round has begun, so that it is spent however it ends.
- Patients are sampled. Each gives one vector, which is clipped once, and the vectors are summed as integers.
- This hospital adds its share of the noise, and then masks that cancel only in the sum of the whole roster.
- The ledger records the reply's hash on the disk, and only then is the reply returned.

Only hospitals whose identity keys the operator trusts share the noise. A server that invents hospitals therefore does
not lower it.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dopafed_client.boundary.entries import Release
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.vector_sources import VectorSource, vectors_of
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import SignedKey
from dopafed_common.privacy.integers import clipped_sum, share_variance
from dopafed_common.privacy.masks import Masker
from dopafed_common.privacy.noise import discrete_gaussian, fresh_stream, poisson_sample
from dopafed_common.stages.table import STAGES
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import Refusal, Refused, Round


def release(
    request: Round,
    query: bytes,
    agreement: "Agreement",
    sources: Mapping[str, VectorSource],
    ledger: Ledger,
    exclusions: int,
    window: Callable[[], AbstractContextManager[None]],
) -> bytes:
    """Answer one round, and return the masked, noisy sum as little-endian 64-bit integers.

    `sources` gives the patients' vectors for each stage, and `exclusions` is how many of the ledger's
    exclusions those have obeyed. All work on patients is done inside `window`, which hides how long it takes.

    Every refusal comes before any patient's data is touched. From then on the round is spent, however it ends.
    """
    study = agreement.study
    ledger.check_round(study.digest, request.stage, request.number)
    stage = study.terms.stage(request.stage)
    trusted = agreement.accept(request.roster, ledger.trusted().values())
    source = sources[stage.name]
    try:
        source.take_query(query)
    except (UserError, ValueError):
        raise Refused(Refusal.MALFORMED) from None

    ledger.begin_round(study.digest, stage.name, request.number)
    try:
        stream = fresh_stream()
        with window():
            chosen = poisson_sample(source.size, stage.sampling_rate, stream)
            total = clipped_sum(vectors_of(source, chosen), stage, STAGES[stage.name].neighbours)
        variance = share_variance(stage, trusted, study.terms.privacy.colluders)
        total += discrete_gaussian(variance, stage.dimension, stream)
        masked = agreement.masker.mask(total, round_context(request, query))
        reply = masked.astype("<u8", copy=False).tobytes()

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
    """Hash all that a hospital was told: the study, the stage, the round, the roster's keys and the query."""
    return hashlib.sha256(request.model_dump_json().encode()).digest() + hashlib.sha256(query).digest()


class Agreement:
    """This hospital's key agreement with the others, for one study's masks. A restart makes a new one."""

    def __init__(self, study: Study, own_key: SignedKey, masker: Masker) -> None:
        self.study = study
        self.own_key = own_key
        self.masker = masker
        self._accepted: list[SignedKey] | None = None

    @classmethod
    def new(cls, study: Study, hospital: str, identity: Ed25519PrivateKey) -> "Agreement":
        """Make a fresh agreement key, and sign it for the study with the hospital's identity key."""
        masker = Masker()
        return cls(study, SignedKey.sign(hospital, identity, masker.public_key, study), masker)

    def accept(self, roster: list[SignedKey], trusted: Iterable[str] = ()) -> int:
        """Agree keys with the roster's other hospitals, or refuse the roster.

        Return how many hospitals share the noise: those in the roster whose identity key is ours or among `trusted`.
        """
        if roster != self._accepted:
            if (
                len(roster) not in self.study.terms.round_sizes
                or len({key.hospital for key in roster}) < len(roster)
                or self.own_key not in roster
                or not all(key.is_genuine(self.study) for key in roster)
            ):
                raise Refused(Refusal.BAD_ROSTER)
            try:
                self.masker.agree([bytes.fromhex(key.key) for key in roster if key != self.own_key])
            except ValueError:
                raise Refused(Refusal.BAD_ROSTER) from None
            self._accepted = list(roster)
        identities = self.study.terms.hospitals
        present = {identities[key.hospital] for key in roster}
        return len(present & {identities[self.own_key.hospital], *trusted})
