"""Choosing the features of the head that segments volumes. The test split plays no part.

    python bench/voxels.py DATA_FOLDER [--only hippocampus] [--folds 1] [--filter]

Fifths of the training patients are scored in turn, on samples of their voxels. The features, the loss, the clipping,
the steps and the size of the noise are the study's own. The variants train side by side on the same noise, which is
quicker than a study each and makes small differences visible. --filter scores whole volumes instead, for the settings
of the guided filter.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from dopafed.simulation.comparison.data import FIFTHS
from dopafed.simulation.shares import share_out
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.inputs.structure_profile import profile_of
from dopafed_common.models import volume_segmenter
from dopafed_common.models.segmenter import overlaps
from dopafed_common.models.volume_segmenter import VolumeSegmenter
from dopafed_common.places import cache_folder
from dopafed_common.privacy.assignment import draw
from dopafed_common.tasks.segmentation.metrics import dice
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.proposal import propose
from segmentation import DATA

CONTEXT = ("pattern", "magnitude", "difference", "extremes")
VARIANTS: dict[str, dict[str, float]] = {
    "The default": {},
    "No token": {"token": 0},
    "Half the token": {"token": 0.5},
    "Twice the token": {"token": 2},
    "No place": {"place": 0},
    "Twice the place": {"place": 2},
    "No neighbourhoods": dict.fromkeys(CONTEXT, 0),
    "Half the neighbourhoods": dict.fromkeys(CONTEXT, 0.5),
    "No magnitudes": {"magnitude": 0},
    "No extremes": {"extremes": 0},
    "Half the step": {"step": 0.5},
    "Twice the step": {"step": 2},
}
FILTERS: dict[str, dict[str, float]] = {
    "The default": {"_MARGIN": volume_segmenter._MARGIN},
    "No filter": {"_FILTER": 0.001, "_MARGIN": 0},
    "Only smoothing": {"_FLAT": 1e6},
    "A narrower filter": {"_FILTER": 0.06},
    "A wider filter": {"_FILTER": 0.09},
    "No margin": {"_MARGIN": 0},
}
_SCORED_POINTS = 4096


class Experiment:
    """One data set's training patients, of whom a fifth is scored."""

    def __init__(self, folder: Path, fold: int, limit: int | None = None) -> None:
        setup, machine = DATA[folder.name], Machine(cache_folder() / "hospitals")
        shared = share_out(folder, None, setup.hospitals, "iid", setup.changes | {"privacy.epsilon": setup.budgets[-1]})
        self.spec: Any = model_spec(shared.plan, 0, machine)
        plan = shared.plan.changed({"data.test": "the test split"})
        self.terms = propose(plan, {name: f"{n:064}" for n, name in enumerate(shared.shares)}, self.spec, None).terms
        records = shared.listing.split("train")
        self.patients = len({record.patient or record.path for record in records})
        sides: dict[bool, list[Any]] = {False: [], True: []}
        for record in list({record.patient or record.path: record for record in records}.values())[:limit]:
            sides[int(FIFTHS * draw(b"fold", record.patient or record.path.files[0].name)) == fold].append(record.path)
        kinds = self.spec.input, replace(self.spec.input, count=_SCORED_POINTS)
        self.training, self.scored = (
            torch.from_numpy(InputReader(kind, machine, quick=True).read(paths, private=True))
            for kind, paths in zip(kinds, sides.values(), strict=True)
        )
        self._whole = InputReader(self.spec.scored_input, machine, quick=True), sides[True]
        self.network = VolumeSegmenter(self.spec)
        self.profile = profile_of(sum(self.spec.input.profile(one.numpy()) for one in self.training), 0.0)
        self.network.choose_features(self.profile)

    @torch.no_grad()
    def weights(self, variants: list[dict[str, float]]) -> Tensor:
        """Return variants × structures × features. The noise is scaled to that of a study of all the patients."""
        network, stage, objective = self.network, self.terms.stage("training"), self.spec.task.objective
        kinds = self.spec.voxel_features.items()
        gains = torch.tensor([[one.get(name, 1) for name, size in kinds for _ in range(size)] for one in variants])
        gains, steps = gains[:, None].float(), torch.tensor([one.get("step", 1) for one in variants])[:, None, None]
        inputs, masks = [network.features(one[None])[0] for one in self.training], self._masks(self.training)
        share, hospitals = len(inputs) / self.patients, len(self.terms.hospitals)
        noise = stage.noise_multiplier * math.sqrt(hospitals / (hospitals - 1)) * share
        steps = steps * self.spec.family.noise_drift / (stage.noise_multiplier * math.sqrt(stage.rounds)) / share
        weights, velocity, late = torch.zeros(3, len(variants), *network.linear.weight.shape)
        random = torch.Generator().manual_seed(0)
        for number in range(stage.rounds):
            total = noise * torch.randn(weights.shape[1:], generator=random)
            for start in range(0, len(inputs), 4):
                some = inputs[start : start + 4]
                outputs = torch.stack([self._outputs(own, gains * weights) for own in some]).requires_grad_()
                with torch.enable_grad():
                    logits = network.structure_logits(outputs)
                    loss = objective.loss(logits, torch.ones(1), masks[start : start + 4], None).sum()
                errors = torch.autograd.grad(loss, outputs)[0].flatten(2).mT
                each = gains * torch.stack([a @ b for a, b in zip(errors, some, strict=True)]).view(-1, *weights.shape)
                total = total + normalize(each, dim=(2, 3), eps=stage.bound).sum(dim=0)
            velocity = self.terms.optimiser.momentum * velocity + total
            weights = weights - steps * velocity
            late += weights * (number >= stage.rounds // 2) / math.ceil(stage.rounds / 2)
        return gains * late

    @torch.no_grad()
    def dice(self, weights: Tensor) -> Any:
        """Return each variant's mean Dice on the scored patients."""
        outputs = torch.stack([self._outputs(self.network.features(one[None])[0], weights) for one in self.scored])
        counts = overlaps(self.network.structure_logits(outputs), self._masks(self.scored)).double().numpy()
        return dice(counts[..., 0], counts[..., 1]).mean(axis=(0, 2))

    def dice_by_filter(self) -> dict[str, float]:
        reader, paths = self._whole
        scans, found = reader.read(paths, private=True), {}
        self.network.linear.weight.data = self.weights([{}])[0]
        for name, constants in FILTERS.items():
            with patch.multiple(volume_segmenter, **constants):
                counts = self.network.outcomes(scans, False).astype(float)
            found[name] = dice(counts[..., 0], counts[..., 1]).mean()
        return found

    def dice_by_features(self) -> dict[str, float]:
        scores = dict(zip(VARIANTS, self.dice(self.weights(list(VARIANTS.values()))), strict=True))
        for name, change in (("Half the radii", 1 / 2), ("Twice the radii", 4)):
            self.network.size *= change
            (scores[name],) = self.dice(self.weights([{}]))
        return scores

    def _masks(self, samples: Tensor) -> Tensor:
        return samples[:, :, None, -len(self.spec.structures) - 1 :]

    @staticmethod
    def _outputs(inputs: Tensor, weights: Tensor) -> Tensor:
        return (inputs @ weights.flatten(0, 1).T).unflatten(1, weights.shape[:2])


def choose(folder: Path, folds: int, limit: int | None, by_filter: bool) -> None:
    found: dict[str, list[float]] = {}
    for fold in range(folds):
        experiment = Experiment(folder, fold, limit)
        print(folder.name, experiment.profile, flush=True)
        scores = experiment.dice_by_filter() if by_filter else experiment.dice_by_features()
        for name, score in scores.items():
            found.setdefault(name, []).append(score)
    for name, own in found.items():
        print(f"| {folder.name} | {name} | {np.mean(own):.3f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=DATA)
    parser.add_argument("--folds", type=int, default=1)
    parser.add_argument("--patients", type=int, help="Read only so many. The noise stays that of the whole set.")
    parser.add_argument("--filter", action="store_true")
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else ["hippocampus", "glioma", "nodules"]:
        choose(arguments.data / name, arguments.folds, arguments.patients, arguments.filter)
