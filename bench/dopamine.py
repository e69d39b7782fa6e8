"""The five methods of the Dopamine paper (arXiv:2101.11693), each training a whole ImageNet ResNet-18 on aptos.

    python bench/dopamine.py DATA_FOLDER/aptos [--validate] [--gain G] [--methods dopafed,central,...] [--runs 1]

The study is examples/dopamine-resnet.toml, and the methods are those of `dopafed compare`. With --validate, a fifth of
the training images is scored in place of the test split, which is how that file's settings were chosen.

Nothing is released, so images share batches here, which is several times as fast as a hospital's way. The script first
checks that the two ways give the same sum.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.methods import METHODS, Setting
from dopafed.simulation.comparison.sums import NO_CLIPPING, Patients, Summer, Sums, Vector
from dopafed.simulation.comparison.training import Trainer
from dopafed.simulation.setup import share_out
from dopafed_client.boundary.cohort import Cohort
from dopafed_common.models.networks import Model, Tuned, build
from dopafed_common.places import cache_folder
from dopafed_common.progress import silent

STUDY = Path(__file__).parents[1] / "examples" / "dopamine-resnet.toml"
BATCH, LOCAL_STEPS = 32, 5
# The paper's figure for each method. The others have no noise.
EPSILONS = {"dopafed": 10.8, "central-dp": 9.1, "parallel-dp": 19.0}


def squared_lengths(layer: nn.Module, inputs: Tensor, errors: Tensor) -> Tensor:
    """Of each image's gradient for the layer's weight. With few positions, the gradient itself need not be formed."""
    if not isinstance(layer, nn.Conv2d):
        return inputs.square().sum(dim=1) * errors.square().sum(dim=1)
    windows = functional.unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
    errors = errors.flatten(2)
    if errors.shape[2] < errors.shape[1]:
        return ((windows.mT @ windows) * (errors.mT @ errors)).sum(dim=(1, 2))
    return (errors @ windows.mT).square().sum(dim=(1, 2))


def gradient(layer: nn.Module, inputs: Tensor, errors: Tensor) -> Tensor:
    if not isinstance(layer, nn.Conv2d):
        return errors.T @ inputs
    return nn.grad.conv2d_weight(inputs, layer.weight.shape, errors, layer.stride, layer.padding, layer.dilation)


def clipped_sum(network: Tuned, pixels: Tensor, labels: Tensor, bound: float) -> Tensor:
    owners = {id(layer.weight): layer for layer in network.embedding.modules() if isinstance(layer, nn.Conv2d)}
    layers = [owners.get(id(weight), network.linear) for weight in network.parameters()]
    passed: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    hooks = [one.register_forward_hook(lambda own, x, y: passed.update({own: (x[0].detach(), y)})) for one in layers]
    loss = functional.cross_entropy(network(pixels), labels, reduction="sum")
    for hook in hooks:
        hook.remove()
    errors = torch.autograd.grad(loss, [passed[layer][1] for layer in layers])
    parts = [(layer, passed[layer][0], own) for layer, own in zip(layers, errors, strict=True)]
    if bound < NO_CLIPPING:
        factors = bound / sum(squared_lengths(*part) for part in parts).sqrt().clamp(min=bound)
        parts = [(layer, inputs, torch.einsum("i,i...->i...", factors, own)) for layer, inputs, own in parts]
    return torch.cat([gradient(*part).flatten() for part in parts])


class BatchedSums(Sums):
    def __init__(self, cohort: Cohort) -> None:
        self._cohort = cohort

    def of(self, network: Model, patients: Patients) -> Summer:
        def summed(weights: Vector, chosen: Patients, bound: float) -> Vector:
            vector_to_parameters(torch.from_numpy(weights).float(), network.parameters())
            total, cohort = torch.zeros(len(weights)), self._cohort
            for start in range(0, len(chosen), BATCH):
                places = cohort_places(cohort, patients[chosen[start : start + BATCH]])
                total += clipped_sum(network, cohort.inputs[places], cohort.labels[places], bound)
            return total.double().numpy()

        return summed


def cohort_places(cohort: Cohort, patients: Patients) -> list[int]:
    return [place for (place,) in (cohort.groups[patient] for patient in patients)]


def check(theirs: Sums, ours: Sums, network: Model, bound: float) -> None:
    torch.manual_seed(0)  # Some heads are so sure of an image that rounding decides its gradient.
    network.linear.reset_parameters()  # Behind a head of zeros, the backbone has no gradient.
    weights, some = parameters_to_vector(network.parameters()).detach().double().numpy(), np.arange(6)
    wanted, found = (sums.of(network, some)(weights, some, bound) for sums in (theirs, ours))
    assert np.linalg.norm(found - wanted) < 1e-3 * np.linalg.norm(wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--gain", type=float)
    parser.add_argument("--step", type=float, default=1, help="It multiplies the study's own step.")
    parser.add_argument("--methods", default=",".join(one.key for one in METHODS if one.models != "apart"))
    parser.add_argument("--runs", type=int, default=1)
    arguments, random = parser.parse_args(), np.random.default_rng()
    shared = share_out(arguments.data, STUDY, None, "iid", {"model.gain": arguments.gain})
    compared = ComparisonData.of(shared, cache_folder(), "cpu", silent, reads_test=not arguments.validate)
    experiment, terms = compared.validation(0) if arguments.validate else compared.test, compared.terms(1)
    trainer = Trainer(compared.cohort, terms, compared.pool, compared.counted)
    first = build(terms.model, len(terms.classes))
    start = parameters_to_vector(first.backbone.parameters()).detach().clone()
    check(trainer._sums, sums := BatchedSums(compared.cohort), first, terms.stage("training").bound)
    trainer._sums = sums
    print("| Method | ε | Accuracy | AUC | The backbone moved by | Seconds |\n" + "|---" * 6 + "|")
    for method in (one for one in METHODS if one.key in arguments.methods.split(",")):
        terms = compared.terms(EPSILONS.get(method.key, 1))
        setting = replace(Setting(arguments.step), local_steps=LOCAL_STEPS if method.models == "averaged" else 1)
        for _ in range(arguments.runs):
            started = time.monotonic()
            (model,) = trainer.models(terms, method, setting, experiment.shares, random)
            scores = model.score(model.outcomes(experiment.inputs), experiment.targets, "test", False)
            moved = (parameters_to_vector(model.network.backbone.parameters()).detach() - start).norm() / start.norm()
            cells = f"{scores.accuracy:.1%} | {scores.auc:.3f} | {moved:.2%} | {time.monotonic() - started:.0f}"
            print(f"| {method.name} | {EPSILONS.get(method.key, 'none')} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
