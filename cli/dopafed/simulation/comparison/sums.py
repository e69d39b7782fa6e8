"""Sums of patients' gradients, as a hospital computes them before any noise."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils import vector_to_parameters

from dopafed_client.boundary.cohort import Cohort
from dopafed_client.boundary.head_batches import HeadWalk
from dopafed_client.boundary.preparation import over_patients
from dopafed_client.boundary.walk import Walk
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.networks import Head, Model, weights_of
from dopafed_common.models.outliner import Outliner
from dopafed_common.privacy.exact import exact_errors
from dopafed_common.privacy.integers import clipping, in_bounds
from dopafed_common.privacy.stage import Neighbours
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.task import Task

Vector = NDArray[np.float64]
Patients = NDArray[np.intp]
Summer = Callable[[Vector, Patients, float], Vector]
"""It takes the weights, the chosen patients and the clipping bound."""
NO_CLIPPING = 2.0**100


class Sums:
    def __init__(self, cohort: Cohort, terms: Terms, machine: Machine) -> None:
        self._cohort = cohort
        self._terms = terms
        self._walk = over_patients(terms.stage("training"), [cohort], terms, machine)

    def of(self, network: Model, patients: Patients) -> Summer:
        """For `network` with its fixed layers as they are now. The chosen are places in `patients`."""
        if isinstance(self._walk, HeadWalk) and isinstance(network, Head):
            return _of_a_head(network, self._cohort, self._terms.model.task, patients)
        if isinstance(network, Outliner):
            return of_an_outliner(network, self._cohort.inputs, [self._cohort.groups[patient] for patient in patients])
        return by_hospital(network, self._walk, patients)


def by_hospital(network: Model, walk: Walk, patients: Patients) -> Summer:
    def summed(weights: Vector, chosen: Patients, bound: float) -> Vector:
        vector_to_parameters(torch.from_numpy(weights).float(), network.parameters())
        walk.take_query(weights_of(network))
        return bound * in_bounds(walk.vectors(patients[chosen]), len(weights), bound, Neighbours.ADDS)

    return summed


def of_an_outliner(network: Outliner, samples: torch.Tensor, groups: Sequence[Sequence[int]]) -> Summer:
    """The same sum as a hospital's, with all patients in one batch. `groups` has each one's places in `samples`."""
    own = samples[[place for group in groups for place in group]]
    sizes = torch.tensor(list(map(len, groups)), dtype=torch.long)
    owners = torch.repeat_interleave(sizes)

    def summed(weights: Vector, chosen: Patients, bound: float) -> Vector:
        vector_to_parameters(torch.from_numpy(weights).float(), network.parameters())
        totals = torch.zeros(len(groups), len(weights)).index_add(0, owners, network.gradients(own))
        means = (totals / sizes[:, None]).double().numpy()[chosen]
        return bound * clipping(np.linalg.norm(means, axis=1), bound) @ means

    return summed


def _of_a_head(head: Head, cohort: Cohort, task: Task, patients: Patients) -> Summer:
    """The same sum, many times sooner. Nothing is released, so all patients may share one batch of float32."""
    groups = [cohort.groups[patient] for patient in patients]
    places = np.array([place for group in groups for place in group], np.intp)
    sizes = torch.tensor(list(map(len, groups)), dtype=torch.long)
    owners, inputs = torch.repeat_interleave(sizes), head.inputs(cohort.inputs[places])
    input_lengths, wanted = inputs.norm(dim=1), cohort.wanted(task, head.linear.out_features)(places)

    def summed(weights: Vector, chosen: Patients, bound: float) -> Vector:
        logits = head.with_prior(inputs @ torch.from_numpy(weights).float().view_as(head.linear.weight).T)
        errors = torch.from_numpy(exact_errors(task.link, logits.numpy(), wanted, head.class_weights)).float()
        errors = errors / sizes[owners, None]
        if len(places) == len(groups):
            lengths = errors.norm(dim=1) * input_lengths
        else:
            blank = inputs.new_zeros(len(groups), inputs.shape[1])
            squares = [blank.index_add(0, owners, inputs * error[:, None]).square().sum(dim=1) for error in errors.T]
            lengths = torch.stack(squares).sum(dim=0).sqrt()
        factors = np.zeros(len(groups), np.float32)
        factors[chosen] = bound * clipping(lengths.double().numpy()[chosen], bound)
        return ((errors * torch.from_numpy(factors)[owners, None]).T @ inputs).flatten().double().numpy()

    return summed
