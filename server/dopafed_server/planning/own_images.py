"""The server's own images: a public pool without labels, and a labelled test set."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.classes import Target
from dopafed_common.data.files import content_hash
from dopafed_common.data.sources import Source, masks_of
from dopafed_common.data.unlabelled import read_pool
from dopafed_common.data.views import spread
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.domain import UNKNOWN_DOMAIN, Domain
from dopafed_common.models.spec import ModelSpec
from dopafed_common.progress import Progress
from dopafed_common.stages.design import Distillation, pool_hash
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.exact_report import Who, who_of
from dopafed_server.planning.domain import MAX_EXAMPLES, Descriptors, acquisition_domain, descriptors_of
from dopafed_server.planning.proposal import require_complete
from dopafed_server.planning.voting_pool import VotingPool
from dopafed_server.student.settings import distillation_terms


@dataclass(frozen=True)
class Inputs:
    """The server's own images, as one network takes them."""

    pool: NDArray[np.float32]
    test: NDArray[np.float32]
    descriptors: Descriptors = field(default_factory=Descriptors)
    domain: Domain = UNKNOWN_DOMAIN
    """What the study and the images' headers say. The descriptors give the rest."""


@dataclass(frozen=True)
class Distilling:
    pool: VotingPool
    inputs: Inputs
    """The student's. Its pool is the images that are voted on."""


@dataclass(frozen=True)
class OwnImages:
    pool: list[Source]
    pool_hash: str | None
    voting_pool: VotingPool | None
    test: list[Source]
    test_labels: list[Target]
    who: Who = field(default_factory=Who)
    field_of_view: list[float] | None = None
    """As the study declares it."""

    @classmethod
    def of(cls, plan: Plan) -> "OwnImages":
        return cls.public(plan).with_test(plan)

    @classmethod
    def public(cls, plan: Plan) -> "OwnImages":
        """Without the test set."""
        require_complete(plan)
        if plan.distillation and not plan.data.public:
            raise UserError(
                "Distillation needs public images for the teachers to vote on, and the study has none. "
                'In the study file, name a folder of unlabelled images under [data]: public = "FOLDER"'
            )
        uses_pool = plan.distillation or (plan.model.family.has_backbone and plan.learns)
        pool = read_pool(Path(plan.data.public), plan.model.scope) if plan.data.public and uses_pool else []
        hashes = [content_hash(path) for path in pool]
        voting_pool = None
        if plan.distillation:
            voting_pool = VotingPool.chosen(pool, hashes, plan.distillation.images, plan.model)
        pin = pool_hash(sorted(hashes)) if pool else None
        return cls(pool, pin, voting_pool, [], [], field_of_view=plan.field_of_view)

    def with_test(self, plan: Plan) -> "OwnImages":
        if plan.data.test is None or plan.only_surveys:
            return self
        (classes, _), reading = require_complete(plan), plan.model.example.for_scoring(plan.data.test_reading)
        listing = plan.task.listing(Path(plan.data.test), reading, classes, plan.model.scope)
        records = listing.split("test")
        if not records:
            raise UserError(f"data.test: {listing.source} has no images in the split 'test'.")
        test, labels = [record.path for record in records], plan.task.targets(records, classes, listing.source)
        by = plan.evaluation.by if plan.evaluation else None
        who = who_of(plan.task, listing, records, plan.data.test_reading, classes, plan.model.scope, by, plan.columns)
        return replace(self, test=test, test_labels=labels, who=who)

    def test_pin(self) -> str:
        """A hash of the test images and their labels, in which names and order play no part."""
        lines = [
            f"{content_hash(path)} {label}{''.join(sorted(content_hash(Path(mask.path)) for mask in masks_of(path)))}\n"
            for path, label in zip(self.test, self.test_labels, strict=True)
        ]
        return hashlib.sha256("".join(sorted(lines)).encode()).hexdigest()

    def distillation(self, plan: Plan, model: ModelSpec) -> Distillation | None:
        return distillation_terms(plan, model, self.voting_pool.pin) if self.voting_pool else None

    def inputs(
        self, model: ModelSpec, distillation: Distillation | None, trains: bool, machine: Machine, progress: Progress
    ) -> tuple[Inputs, Distilling | None]:
        distilling, domain = None, acquisition_domain(model, self.field_of_view, self.pool + self.test)
        if distillation and self.voting_pool:  # First, since a backbone's tokens bring its features with them.
            voted, kind = self.voting_pool.paths, distillation.student.input
            inputs = InputReader(kind, machine).read([*voted, *self.test], progress=progress)
            public, tested = inputs[: len(voted)], inputs[len(voted) :]
            descriptors = Descriptors(descriptors_of(kind, public), descriptors_of(kind, tested))
            distilling = Distilling(self.voting_pool, Inputs(public, tested, descriptors, domain))
        test, kind = self.test if trains else [], model.fixed_input
        found = read_inputs(model, self.pool, test, machine, progress)
        tested = found.test
        if kind != model.input:  # A backbone that is tuned takes pixels, and its domain is of the frozen one.
            tested = InputReader(kind, machine).read([test[place] for place in spread(len(test), MAX_EXAMPLES)])
        descriptors = Descriptors(descriptors_of(kind, found.pool), descriptors_of(kind, tested))
        return replace(found, descriptors=descriptors, domain=domain), distilling


def read_inputs(
    model: ModelSpec, pool: list[Source], test: list[Source], machine: Machine, progress: Progress
) -> Inputs:
    if model.fixed_input != model.scored_input:
        public = InputReader(model.fixed_input, machine).read(pool, progress=progress)
        return Inputs(public, InputReader(model.scored_input, machine).read(test, progress=progress))
    inputs = InputReader(model.input, machine).read(pool + test, progress=progress)
    return Inputs(inputs[: len(pool)], inputs[len(pool) :])
