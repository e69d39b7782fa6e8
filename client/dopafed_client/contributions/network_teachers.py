"""Teachers that are networks trained whole, each with one vote for each public image."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import one_hot

from dopafed_client.contributions.contribution import Ballot
from dopafed_common.models.students.networks import fitted, probabilities
from dopafed_common.stages.design import NetworkTeachers


class Networks:
    def __init__(self, pool: NDArray[np.float32], teachers: NetworkTeachers, classes: int) -> None:
        self._pool = torch.from_numpy(pool)
        self._teachers = teachers
        self._classes = classes

    def teach(self, inputs: Tensor, labels: Tensor, seed: int) -> Ballot:
        targets = one_hot(labels, self._classes).float()
        network = fitted(self._teachers.spec, inputs, targets, self._teachers.epochs, seed)
        choices = probabilities(network, self._pool).argmax(dim=1)
        return lambda: one_hot(choices, self._classes).double().numpy()
