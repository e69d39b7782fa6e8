"""The data that every method gets: the same patients at the same hospitals, as the same inputs."""

import secrets
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dopafed.simulation.comparison.training import Patients, Trainer
from dopafed.simulation.shares import SharedData
from dopafed_client.boundary.cohort import Cohort
from dopafed_common.data.categories import Target
from dopafed_common.data.files import content_hash
from dopafed_common.data.records import files_of
from dopafed_common.display import Progress
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.spec import ModelSpec
from dopafed_common.privacy.assignment import draw, grouped
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Terms
from dopafed_server.planning.earlier import checkpoint_of
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.own_images import OwnImages, read_inputs
from dopafed_server.planning.proposal import propose, require_complete

FIFTHS = 5


@dataclass(frozen=True)
class Experiment:
    """Each hospital's training patients, and the examples on which the model is scored."""

    shares: list[Patients]
    inputs: NDArray[np.float32]
    targets: list[Target]
    fixed_inputs: NDArray[np.float32]
    """The scored images, as a hospital's own head takes them."""
    owners: NDArray[np.intp] | None
    """Each scored image's hospital, or −1, if a column makes the hospitals."""


@dataclass(frozen=True)
class ComparisonData:
    """A simulation's patients and test split, embedded once for all runs."""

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
        """Read and embed a simulation's data. Without `reads_test`, the test split is never opened."""
        plan, listing = shared.plan, shared.listing
        own = OwnImages.of(plan)
        classes, _ = require_complete(plan)
        pool = own.pool
        if not pool and plan.model.family.has_backbone:
            pool = [record.path for record in listing.split("public")]
        test = own.test or [record.path for record in listing.split("test")]
        if not reads_test:
            test = []
        elif not test:
            raise UserError(f"{listing.source} has no images in the split 'test', so nothing could be scored.")
        server, machine = Machine(cache / "server", device), Machine(cache / "hospitals", device)
        model = model_spec(plan, len(pool), server)
        at_server = read_inputs(model, pool, test, server, progress)

        records = [record for share in shared.shares.values() for record in share]
        paths = [record.path for record in records]
        inputs = {
            kind: kind.held(InputReader(kind, machine, quick=True).read(paths, private=True, progress=progress))
            for kind in dict.fromkeys([model.input, model.fixed_input])
        }
        groups = grouped((record.patient for record in records), plan.unit)
        firsts = [group[0] for group in groups]
        identities = [records[first].patient or content_hash(paths[first]) for first in firsts]
        labels = torch.tensor(plan.task.labels.targets(records, classes, listing.source))
        cohort = Cohort(inputs[model.input], labels, groups, identities, list(map(str, paths)))
        counted = replace(cohort, inputs=inputs[model.fixed_input])
        hospitals = np.repeat(np.arange(len(shared.shares)), [len(share) for share in shared.shares.values()])
        shares = [np.flatnonzero(hospitals[firsts] == hospital) for hospital in range(len(shared.shares))]

        targets = own.test_labels or plan.task.labels.targets(listing.split("test"), classes, listing.source)
        fixed = at_server.test
        if model.fixed_input != model.input:
            fixed = InputReader(model.fixed_input, server).read(test, progress=progress)
        numbers = {name: number for number, name in enumerate(shared.shares)}
        owners = np.array([numbers.get(shared.test_owners.get(str(files_of(path)[0]), ""), -1) for path in test])
        experiment = Experiment(
            shares, at_server.test, targets if test else [], fixed, owners if (owners >= 0).any() else None
        )
        return cls(plan, model, cohort, counted, at_server.pool, experiment, machine)

    def trainer(self, terms: Terms) -> Trainer:
        """Return the trainer for these patients and this study's model."""
        return Trainer(self.cohort, terms, self.pool, self.counted, checkpoint_of(self.plan), self.machine)

    def terms(self, epsilon: float) -> Terms:
        """Return the study that `simulate` would propose, with the noise that spends `epsilon`."""
        training = self.plan.training.model_copy(update={"noise_multiplier": None})
        plan = self.plan.model_copy(update={"training": training}).changed({"privacy.epsilon": epsilon})
        plan = plan.changed({"data.test": plan.data.test or "the test split"})  # A simulation's server has one.
        stand_ins = {name: secrets.token_hex(32) for name in require_complete(self.plan)[1]}
        pool_hash = secrets.token_hex(32) if len(self.pool) else None
        return propose(plan, stand_ins, self.model, pool_hash).terms

    def validation(self, fold: int, remedy: str = "Use --no-tuning.") -> Experiment:
        """Return an experiment that scores one fifth of the training patients. The test split has no part in it."""
        cohort = self.cohort
        key = f"{self.plan.training.seed} fold".encode()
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
        """Return the indices of these patients' examples in the cohort."""
        return [place for patient in patients for place in self.cohort.groups[patient]]
