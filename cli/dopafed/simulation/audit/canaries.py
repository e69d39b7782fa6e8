"""Studies whose patients are canaries: made-up gradients and votes that go through a hospital's own release."""

import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from numpy.typing import NDArray
from scipy.linalg import block_diag, hadamard

from dopafed_client.boundary.chain import Chain
from dopafed_client.boundary.entries import Approval, Dataset, Trust, TrustedCard
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.release import release, round_context
from dopafed_client.boundary.roster import Agreement
from dopafed_common.identity.keys import public_identity
from dopafed_common.inputs.backbones.pin import BackbonePin
from dopafed_common.models.spec import HeadSpec
from dopafed_common.privacy.integers import Block, Products
from dopafed_common.stages.design import PoolPin
from dopafed_common.stages.table import StageName
from dopafed_common.study.guarantee import guarantee
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import Round
from dopafed_server.planning.proposal import propose, require_complete
from dopafed_server.student.settings import distillation_terms

CANARIES = 2048
"""In one study, whose gradients have as many numbers, or whose teachers vote on as many images."""
_UNUSED = "0" * 64
# In clipping bounds. Only the clipping keeps a canary within the sensitivity.
_LENGTH = 10
_FORWARDS, _BACKWARDS = b"+", b"-"
_SINGLY = 16


@dataclass(frozen=True)
class Observation:
    """One study as the server and the colluders see it. Each array has a column for each canary."""

    features: NDArray[np.float64]
    signal: NDArray[np.float64]
    """What a canary would add to each of its features, up to a factor."""
    included: NDArray[np.bool_]


class Route:
    """How a release takes whole vectors: the statistics, the evaluation, and gradients by patient or of networks."""

    name = "patients"
    stage: StageName = "training"
    invents_hospitals = False

    def __init__(self) -> None:
        # At right angles, so that none hides another. Half lie along one coordinate, and half are spread over many.
        half = CANARIES // 2
        self.directions = block_diag(np.eye(half), hadamard(half) / np.sqrt(half))

    def study(self, plan: Plan, keys: dict[str, str], head: HeadSpec) -> Study:
        return propose(plan, keys, head, _UNUSED)

    def rows(self, included: NDArray[np.bool_]) -> NDArray[np.float64]:
        return self.directions[included]

    def block(self, rows: NDArray[np.float64]) -> Block:
        return rows


class _ByFactors(Route):
    """How it takes a head's gradients by image, each as the outer product of an error and an input."""

    name = "factors"

    def block(self, rows: NDArray[np.float64]) -> Block:
        """A canary lies in one class's half of the weights. Both factors are long, so both lengths must count."""
        halves = rows.reshape(len(rows), 2, -1)
        return Products(np.asarray(4 * halves.any(axis=2), np.float32), halves.sum(axis=1).astype(np.float32) / 4)


class _ByTeachers(Route):
    """How it takes votes. Every teacher is there, and a canary turns its teacher's votes round."""

    name = "teachers"
    stage = "voting"

    def __init__(self) -> None:
        super().__init__()
        self.directions = np.kron(self.directions, [1, -1]) / np.sqrt(2)

    def study(self, plan: Plan, keys: dict[str, str], head: HeadSpec) -> Study:
        votes = {"distillation.student": "cnn", "distillation.rounds": plan.training.rounds}
        plan, pool = plan.changed(votes), PoolPin(images=CANARIES, size=1, sha256=_UNUSED)
        return propose(plan, keys, head, _UNUSED, distillation_terms(plan, head, pool))

    def rows(self, included: NDArray[np.bool_]) -> NDArray[np.float64]:
        return np.where(included, 1, -1)[:, None] * self.directions


class _AmongInvented(Route):
    """The server holds the key of every hospital that has no canaries, and the real ones have no card for those."""

    name = "invented"
    invents_hospitals = True


ROUTES: tuple[type[Route], ...] = (Route, _ByFactors, _ByTeachers, _AmongInvented)
"""Every way in which `release` clips, sums and shares the noise."""


class _Canaries:
    """A walk. The query turns every canary round, as the weights may turn a patient's gradient."""

    def __init__(self, rows: NDArray[np.float64], route: Route) -> None:
        self.size = len(rows)
        self._rows = {_FORWARDS: rows, _BACKWARDS: -rows}
        self._route = route
        self._query = _FORWARDS

    def take_query(self, query: bytes) -> None:
        self._query = query

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        """It fails before the last few, so that they go the way that a release takes after a failure."""
        rows, together = self._rows[self._query], len(chosen) - _SINGLY * (len(chosen) > _SINGLY)
        if together:
            yield self._route.block(rows[:together] if len(chosen) == self.size else rows[chosen[:together]])
        if together < len(chosen):
            raise MemoryError


class CanaryStudies:
    """Runs one plan again and again, with new keys and new canaries."""

    def __init__(self, plan: Plan, route: Route) -> None:
        self._route = route
        self._identities = {name: Ed25519PrivateKey.generate() for name in require_complete(plan)[1]}
        pin = BackbonePin(name="canaries", revision=None, sha256=_UNUSED)
        head = HeadSpec(image_size=8, backbone=pin, features=CANARIES // 2 - 1, components=0, bias=0.2)
        keys = {name: public_identity(key) for name, key in self._identities.items()}
        self.terms = route.study(plan, keys, head).terms
        self.guarantee = guarantee(self.terms)

    def observation(self, random: np.random.Generator) -> Observation:
        """`random` includes the canaries. The hospitals draw their own noise, as always."""
        study = Study.read(self.terms.model_copy(update={"nonce": secrets.token_hex(32)}).encoded())
        stage, privacy = study.terms.stage(self._route.stage), study.terms.privacy
        included = random.random(CANARIES) < 0.5
        # In the Thue-Morse order, which has no period for repeated noise to hide in.
        signs = np.array([(-1.0) ** number.bit_count() for number in range(stage.rounds)])
        agreements = [Agreement.new(study, name, key) for name, key in self._identities.items()]
        present = _Canaries(_LENGTH * stage.bound * self._route.rows(included), self._route)
        absent, homes = _Canaries(np.zeros((0, stage.dimension)), self._route), privacy.hospitals_per_patient
        roster, rounds = [agreement.own_key for agreement in agreements], []
        invents = self._route.invents_hospitals
        real, first_known = list(self._identities)[: homes if invents else None], len(roster) - privacy.colluders
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            ledgers = [
                stack.enter_context(closing(approved_ledger(Path(folder, key.hospital), study, real))) for key in roster
            ]
            for number, sign in enumerate(signs, 1):
                request = Round(digest=study.digest, stage=stage.name, number=number, roster=roster)
                query = _FORWARDS if sign > 0 else _BACKWARDS
                replies = [
                    release(request, query, agreement, {stage.name: present if place < homes else absent}, ledger)
                    for place, (agreement, ledger) in enumerate(zip(agreements, ledgers, strict=True))
                ]
                masked = np.array([np.frombuffer(reply, dtype="<u8") for reply in replies])
                # The last hospitals collude or are invented. Each takes off its own masks, and is left with its noise.
                known = np.zeros(stage.dimension, np.uint64)
                for place in range(min(len(real), first_known), len(roster)):
                    masks = agreements[place].masker.mask(np.zeros_like(known, np.int64), round_context(request, query))
                    known += masked[place] - masks
                rounds.append((masked.sum(axis=0), known, masked[0]))
        totals, noise, single = map(np.array, zip(*rounds, strict=True))
        # Two replies of one hospital tell nothing, unless their masks are missing or the same.
        seen = np.concatenate([totals, noise, single[1:] - single[0]]).view(np.int64).astype(np.float64)
        signal = np.concatenate([homes * signs, 0 * signs, signs[1:] - signs[0]])
        return Observation(seen @ self._route.directions.T, signal, included)


def approved_ledger(path: Path, study: Study, trusted: Iterable[str]) -> Ledger:
    terms, cost = study.terms, guarantee(study.terms).epsilon
    Chain.create(path)
    ledger, privacy = Ledger(path), terms.privacy
    cards = [TrustedCard(hospital=name, fingerprint=terms.hospitals[name], source="") for name in trusted]
    ledger.record(Trust(cards=cards))
    ledger.record(
        Dataset(
            name="canaries",
            path="",
            unit=privacy.unit,
            colluders=privacy.colluders,
            epsilon_cap=privacy.epsilon,
            delta_cap=privacy.delta,
        )
    )
    ledger.record(
        Approval(
            digest=study.digest,
            study=terms.name,
            dataset="canaries",
            version=0,
            files=_UNUSED,
            epsilon=cost,
            privacy=privacy,
            hospitals=len(terms.hospitals),
            stages=terms.stages,
        )
    )
    return ledger
