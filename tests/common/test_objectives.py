"""The loss that a task states is the one whose gradient the boundary computes for a shared batch."""

import numpy as np
import pytest
import torch

from dopafed_common.privacy.exact import exact_logit_gradients
from dopafed_common.tasks.table import TASKS
from dopafed_common.tasks.task import Objective


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("classification", [0, 2, 1, 1]),
        ("findings", [[1, 0, -1], [0, 0, 0], [-1, -1, -1], [1, 1, 0]]),
        ("regression", [0, 2**29, 2**30, 12345]),
    ],
)
def test_the_stated_loss_has_the_exact_gradient(name, labels):
    objective = TASKS[name].default.objective
    targets = np.array([objective.output_targets(label, 3) for label in np.array(labels)])
    logits = torch.tensor([[0.0, 0, 0], [3, -2, 0.5], [-20, 1, 9], [0.1, 0.2, -4]], dtype=torch.float64)
    weights = np.array([0.5, 2, 1], np.float32)
    exact = exact_logit_gradients(objective.link, logits.numpy(), targets, weights)
    losses = objective.loss(logits.requires_grad_(), torch.tensor(targets), torch.zeros(4, 0), torch.tensor(weights))
    losses.sum().backward()
    assert logits.grad.numpy() == pytest.approx(exact, abs=1e-8)


def test_a_task_with_its_own_loss_has_its_own_family():
    """Otherwise a head's shared batches would train on the default loss without a word."""
    for task in (kind.default for kind in TASKS.values()):
        assert task.family or type(task.objective).loss is Objective.loss
