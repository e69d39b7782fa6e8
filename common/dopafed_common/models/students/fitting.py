"""Ordinary training, for a student on public images and for a teacher that never leaves its hospital."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from dopafed_common.models.spec import StudentSpec
from dopafed_common.models.student_kinds import STUDENTS
from dopafed_common.models.students.networks import BATCH, build_student
from dopafed_common.progress import Progress, silent


def fitted(
    spec: StudentSpec,
    inputs: Tensor,
    targets: Tensor,
    epochs: int,
    seed: int,
    job: str = "",
    progress: Progress = silent,
) -> nn.Module:
    """A network trained on `targets`, which have a row of class probabilities for each input."""
    network = build_student(spec, targets.shape[1], seed).train()
    network.standardise(inputs)
    rate, steps = STUDENTS[spec.network].learning_rate, epochs * math.ceil(len(inputs) / BATCH)
    optimiser = torch.optim.AdamW(network.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 10, 1) * (1 - step / steps))
    order = torch.Generator().manual_seed(seed)
    for epoch in range(epochs):
        progress(job, epoch, epochs)
        for batch in torch.randperm(len(inputs), generator=order).split(BATCH):
            optimiser.zero_grad()
            cross_entropy(network(inputs[batch]), targets[batch]).backward()
            optimiser.step()
            schedule.step()
    network.eval().settle(inputs, targets)
    progress(job, epochs, epochs)
    return network


@torch.inference_mode()
def probabilities(network: nn.Module, inputs: Tensor) -> Tensor:
    return torch.cat([network(part) for part in inputs.split(BATCH)]).softmax(dim=1)
