"""A hospital's labelled images as a fit sees them: fixed features, and the shared model's logits."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dopafed_common.data.classes import Target
from dopafed_common.data.sources import Source
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.classifier import Classifier
from dopafed_common.progress import EMBEDDING, Progress, silent

_AT_ONCE = 256


@dataclass(frozen=True)
class Examples:
    """Each field has a row for each image."""

    features: Tensor
    logits: Tensor
    targets: NDArray[np.int64]
    wanted: NDArray[np.float64]
    patients: NDArray[np.intp]
    """Images of one patient have the same number."""

    def __len__(self) -> int:
        return len(self.patients)

    def only(self, rows: NDArray[np.intp] | NDArray[np.bool_]) -> "Examples":
        return Examples(*(getattr(self, field.name)[rows] for field in fields(self)))


def numbered(identities: Sequence[object]) -> NDArray[np.intp]:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(identity, len(numbers)) for identity in identities], np.intp)


def examples_of(
    model: Classifier,
    inputs: NDArray[np.float32],
    fixed_inputs: NDArray[np.float32],
    targets: Sequence[Target | list[int]],
    patients: NDArray[np.intp],
) -> Examples:
    return _examples(model, [_outputs(model, inputs, fixed_inputs)], targets, patients)


def read_examples(
    model: Classifier,
    paths: Sequence[Source],
    targets: Sequence[Target | list[int]],
    patients: NDArray[np.intp],
    *,
    quick: bool,
    private: bool = True,
    progress: Progress = silent,
) -> Examples:
    """`quick` and `private` are as a node reads its images, so that what it has embedded is found in the cache."""
    kinds = model.spec.input, model.spec.fixed_input
    readers, outputs = {kind: InputReader(kind, model.machine, quick=quick) for kind in set(kinds)}, []
    for start in range(0, len(paths), _AT_ONCE):

        def shown(_: str, done: int, __: int, start: int = start) -> None:
            progress(EMBEDDING, start + done, len(paths))

        part = paths[start : start + _AT_ONCE]
        read = {kind: reader.read(part, private=private, progress=shown) for kind, reader in readers.items()}
        outputs.append(_outputs(model, *(read[kind] for kind in kinds)))
    return _examples(model, outputs, targets, patients)


@torch.no_grad()
def _outputs(
    model: Classifier, inputs: NDArray[np.float32], fixed_inputs: NDArray[np.float32]
) -> tuple[Tensor, Tensor]:
    summary = model.spec.fixed_input.summary()
    features = torch.cat([summary(part) for part in torch.from_numpy(fixed_inputs).split(_AT_ONCE)])
    return features, model.logits(inputs).nan_to_num(0, 0, 0)


def _examples(
    model: Classifier,
    outputs: Sequence[tuple[Tensor, Tensor]],
    targets: Sequence[Target | list[int]],
    patients: NDArray[np.intp],
) -> Examples:
    features, logits = (torch.cat(parts) for parts in zip(*outputs, strict=True))
    wanted = np.array([model.task.wanted(target, len(model.classes)) for target in np.asarray(targets)])
    return Examples(features, logits, np.asarray(targets), wanted, patients)
