"""Studies whose patients are canaries: made-up gradients and votes that go through a hospital's own `release`.

The clipping, the noise, the masks and the ledger are the real ones, and the noise has no seed. A `Route` is one of the
ways in which a release takes its vectors or shares its noise. An `Observation` is what the server and the colluders
see.
"""

import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from numpy.typing import NDArray
from scipy.linalg import block_diag, hadamard

from dopafed_client.boundary.chain import Chain
from dopafed_client.boundary.entries import Approval, Dataset, Trust, TrustedCard
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.release import Agreement, release, round_context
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
"""The canaries in one study. Its gradients have as many numbers, or its teachers vote on as many images."""
_UNUSED = "0" * 64
# A canary is this many clipping bounds long, so only the clipping keeps a canary within the sensitivity.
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
    """The route of whole vectors: the statistics, the evaluation, and gradients by patient or of networks."""

    name = "patients"
    stage: StageName = "training"
    invents_hospitals = False

    def __init__(self) -> None:
        # The canaries are orthogonal, so none hides another. Half lie along one coordinate, and half span many.
        half = CANARIES // 2
        self.directions = block_diag(np.eye(half), hadamard(half) / np.sqrt(half))

    def study(self, plan: Plan, keys: dict[str, str], head: HeadSpec) -> Study:
        """Return the study that the canaries go through."""
        return propose(plan, keys, head, _UNUSED)

    def rows(self, included: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Return the vectors, of unit length, that a hospital has if these canaries are included."""
        return self.directions[included]

    def block(self, rows: NDArray[np.float64]) -> Block:
        """Return some vectors in the form in which this route hands them to a release."""
        return rows


class _ByFactors(Route):
    """The route of a head's gradients by image, each as the outer product of a logit gradient and an input."""

    name = "factors"

    def block(self, rows: NDArray[np.float64]) -> Block:
        """A canary lies in one class's half of the weights. Both factors are long, so both lengths must count."""
        halves = rows.reshape(len(rows), 2, -1)
        return Products(np.asarray(4 * halves.any(axis=2), np.float32), halves.sum(axis=1).astype(np.float32) / 4)


class _ByTeachers(Route):
    """The route of votes. Every teacher is there, and a canary turns its teacher's votes round."""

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
    """A vector source of canaries. The query turns every canary round, as the weights may turn a patient's gradient."""

    def __init__(self, rows: NDArray[np.float64], route: Route) -> None:
        self.size = len(rows)
        self._rows = {_FORWARDS: rows, _BACKWARDS: -rows}
        self._route = route
        self._query = _FORWARDS

    def take_query(self, query: bytes) -> None:
        self._query = query

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        """Yield all but the last few and then fail, so that those go the way that a release takes after a failure."""
        rows = self._rows[self._query]
        together = len(chosen) - _SINGLY if len(chosen) > _SINGLY else len(chosen)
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
        """Run one study. `random` decides which canaries are included, and the hospitals draw their own noise."""
        study = Study.read(self.terms.model_copy(update={"nonce": secrets.token_hex(32)}).encoded())
        stage, privacy = study.terms.stage(self._route.stage), study.terms.privacy
        included = random.random(CANARIES) < 0.5
        # The signs are in the Thue-Morse order, which has no period for repeated noise to hide in.
        signs = np.array([(-1.0) ** number.bit_count() for number in range(stage.rounds)])
        agreements = [Agreement.new(study, name, key) for name, key in self._identities.items()]
        present = _Canaries(_LENGTH * stage.bound * self._route.rows(included), self._route)
        absent = _Canaries(np.zeros((0, stage.dimension)), self._route)
        homes = privacy.hospitals_per_patient  # The first so many hospitals hold the canaries.
        roster = [agreement.own_key for agreement in agreements]
        real = list(self._identities)
        if self._route.invents_hospitals:
            real = real[:homes]
        first_known = len(roster) - privacy.colluders
        rounds = []
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            ledgers = [
                stack.enter_context(closing(approved_ledger(Path(folder, key.hospital), study, real))) for key in roster
            ]
            for number, sign in enumerate(signs, 1):
                request = Round(digest=study.digest, stage=stage.name, number=number, roster=roster)
                query = _FORWARDS if sign > 0 else _BACKWARDS
                replies = [
                    release(
                        request,
                        query,
                        agreement,
                        {stage.name: present if place < homes else absent},
                        ledger,
                        0,
                        nullcontext,
                    )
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
    """Create a ledger that has approved the study, and has the cards of the `trusted` hospitals."""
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
