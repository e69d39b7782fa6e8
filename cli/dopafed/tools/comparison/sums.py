"""Sums of patients' gradients, as a hospital computes them before any noise."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils import vector_to_parameters

from dopafed_client.boundary.cohort import Cohort, Contribution
from dopafed_client.boundary.preparation import gradients_for
from dopafed_client.contributions.gradients import loss
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.networks import Head, Model, weights_of
from dopafed_common.study.terms import Terms

Vector = NDArray[np.float64]
Patients = NDArray[np.intp]
Summer = Callable[[Vector, Patients, float], Vector]
"""From the weights, the chosen patients and the clipping bound, which may be infinite."""


class Sums:
    def __init__(self, cohort: Cohort, terms: Terms, machine: Machine) -> None:
        self._cohort = cohort
        self._gradients = None if terms.model.kind == "head" else gradients_for(cohort, terms, machine)

    def of(self, network: Model, patients: Patients) -> Summer:
        """For `network` with its fixed layers as they are now. The chosen are places in `patients`."""
        if self._gradients:
            return by_hospital(network, self._gradients, patients)
        assert isinstance(network, Head)
        return _of_a_head(network, self._cohort, patients)


def by_hospital(network: Model, gradients: Contribution, patients: Patients) -> Summer:
    def summed(weights: Vector, chosen: Patients, bound: float) -> Vector:
        vector_to_parameters(torch.from_numpy(weights).float(), network.parameters())
        gradients.take_query(weights_of(network))
        total, part = np.zeros_like(weights), np.empty_like(weights)
        for rows in gradients.vectors(patients[chosen]):
            assert isinstance(rows, np.ndarray)  # Only a head gives products.
            lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(1e-30)
            total += np.einsum("i,ij->j", np.minimum(1, bound / lengths), rows, out=part)
        return total

    return summed


def _of_a_head(head: Head, cohort: Cohort, patients: Patients) -> Summer:
    """The same sum, many times sooner: an image's gradient is the outer product of its error and its input."""
    groups = [cohort.groups[patient] for patient in patients]
    places = torch.tensor([place for group in groups for place in group], dtype=torch.long)
    sizes = torch.tensor(list(map(len, groups)), dtype=torch.long)
    owners, inputs, labels = torch.repeat_interleave(sizes), head.inputs(cohort.inputs[places]), cohort.labels[places]
    input_lengths = inputs.norm(dim=1)

    def summed(weights: Vector, chosen: Patients, bound: float) -> Vector:
        scores = head.with_prior(inputs @ torch.from_numpy(weights).float().view_as(head.linear.weight).T)
        (errors,) = torch.autograd.grad(loss(scores.requires_grad_(), labels, head.emphasis), scores)
        errors = errors / sizes[owners, None]
        if len(places) == len(groups):
            lengths = errors.norm(dim=1) * input_lengths
        else:
            blank = inputs.new_zeros(len(groups), inputs.shape[1])
            squares = [blank.index_add(0, owners, inputs * error[:, None]).square().sum(dim=1) for error in errors.T]
            lengths = torch.stack(squares).sum(dim=0).sqrt()
        factors = torch.zeros(len(groups))
        factors[chosen] = (bound / lengths[chosen].clamp(min=1e-30)).clamp(max=1)
        return ((errors * factors[owners, None]).T @ inputs).flatten().double().numpy()

    return summed
