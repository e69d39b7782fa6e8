"""The data that every method gets: the same patients at the same hospitals, as the same inputs."""

import secrets
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dopafed.simulation.comparison.sums import Patients
from dopafed.simulation.setup import SharedData
from dopafed_client.boundary.cohort import Cohort
from dopafed_common.data.classes import Target
from dopafed_common.data.files import content_hash
from dopafed_common.data.sources import files_of
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.spec import ModelSpec
from dopafed_common.privacy.assignment import draw, grouped
from dopafed_common.progress import Progress
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Terms
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.own_images import OwnImages, read_inputs
from dopafed_server.planning.proposal import propose, require_complete

FIFTHS = 5


@dataclass(frozen=True)
class Experiment:
    """Who trains, and what is scored."""

    shares: list[Patients]
    inputs: NDArray[np.float32]
    targets: list[Target]
    fixed_inputs: NDArray[np.float32]
    """The scored images, as a hospital's own head takes them."""
    owners: NDArray[np.intp] | None
    """Each scored image's hospital, or −1, if a column makes the hospitals."""


@dataclass(frozen=True)
class ComparisonData:
    plan: Plan
    model: ModelSpec
    cohort: Cohort
    counted: Cohort
    """The same patients, as the statistics take them."""
    pool: NDArray[np.float32]
    test: Experiment
    machine: Machine

    @classmethod
    def of(
        cls, shared: SharedData, cache: Path, device: str, progress: Progress, *, reads_test: bool = True
    ) -> "ComparisonData":
        plan, listing, own = shared.plan, shared.listing, OwnImages.of(shared.plan)
        classes, _ = require_complete(plan)
        pool = own.pool or (
            [record.path for record in listing.split("public")] if plan.model.family.has_backbone else []
        )
        test = own.test or [record.path for record in listing.split("test")]
        if not reads_test:
            test = []
        elif not test:
            raise UserError(f"{listing.source} has no images in the split 'test', so nothing could be scored.")
        records = [(hospital, record) for hospital, share in enumerate(shared.shares.values()) for record in share]
        groups = grouped((record.patient for _, record in records), plan.unit)
        hospitals, firsts = zip(*(records[group[0]] for group in groups), strict=True)

        model = model_spec(plan, len(pool), server := Machine(cache / "server", device))
        at_server = read_inputs(model, pool, test, server, progress)
        paths = [record.path for _, record in records]
        machine = Machine(cache / "hospitals", device)
        inputs = {
            kind: torch.from_numpy(InputReader(kind, machine, quick=True).read(paths, private=True, progress=progress))
            for kind in dict.fromkeys([model.input, model.fixed_input])
        }
        cohort = Cohort(
            inputs[model.input],
            torch.tensor(plan.task.targets([record for _, record in records], classes, listing.source)),
            groups,
            [record.patient or content_hash(record.path) for record in firsts],
            list(map(str, paths)),
        )
        shares = [np.flatnonzero(np.array(hospitals) == hospital) for hospital in range(len(shared.shares))]
        targets = own.test_labels or plan.task.targets(listing.split("test"), classes, listing.source)
        counted = replace(cohort, inputs=inputs[model.fixed_input])
        fixed = (
            at_server.test if len(inputs) == 1 else InputReader(model.fixed_input, server).read(test, progress=progress)
        )
        numbers, named = {name: number for number, name in enumerate(shared.shares)}, shared.test_owners
        owners = np.array([numbers.get(named.get(str(files_of(path)[0]), ""), -1) for path in test])
        experiment = Experiment(
            shares, at_server.test, targets if test else [], fixed, owners if (owners >= 0).any() else None
        )
        return cls(plan, model, cohort, counted, at_server.pool, experiment, machine)

    def terms(self, epsilon: float) -> Terms:
        """The study that `simulate` would propose, with the noise that spends `epsilon`."""
        training = self.plan.training.model_copy(update={"noise_multiplier": None})
        plan = self.plan.model_copy(update={"training": training}).changed({"privacy.epsilon": epsilon})
        plan = plan.changed({"data.test": plan.data.test or "the test split"})  # A simulation's server has one.
        stand_ins = {name: secrets.token_hex(32) for name in require_complete(self.plan)[1]}
        pool_hash = secrets.token_hex(32) if len(self.pool) else None
        return propose(plan, stand_ins, self.model, pool_hash).terms

    def validation(self, fold: int, remedy: str = "Use --no-tuning.") -> Experiment:
        """A fifth of the training patients is scored, and the others train. The test split has no part in it."""
        key, cohort = f"{self.plan.training.seed} fold".encode(), self.cohort
        is_held = np.array([int(FIFTHS * draw(key, identity)) == fold for identity in cohort.identities])
        if is_held.all() or not is_held.any():
            raise UserError(f"There are too few patients to choose settings on a fifth of them. {remedy}")
        places = self.images_of(np.flatnonzero(is_held))
        shares = [share[~is_held[share]] for share in self.test.shares]
        owners = np.zeros(len(cohort.inputs), np.intp)
        for number, share in enumerate(self.test.shares):
            owners[self.images_of(share)] = number
        inputs, fixed = (one.inputs[places].numpy() for one in (cohort, self.counted))
        owned = None if self.test.owners is None else owners[places]
        return Experiment(shares, inputs, cohort.labels[places].tolist(), fixed, owned)

    def images_of(self, patients: Patients) -> list[int]:
        return [place for patient in patients for place in self.cohort.groups[patient]]
