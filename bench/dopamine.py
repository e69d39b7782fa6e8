"""The five methods of the Dopamine paper (arXiv:2101.11693), each training a whole ImageNet ResNet-18 on aptos.

    python bench/dopamine.py DATA_FOLDER/aptos [--validate] [--gain G] [--methods dopafed,central,...] [--runs 1]

The study is examples/dopamine-resnet.toml, and the methods are those of `dopafed compare`. With --validate, a fifth of
the training images is scored in place of the test split, which is how that file's settings were chosen.

On the validation fifth, a head on the frozen backbone scored 74.2%. The whole network scored 73.1% with that file's
gain of 256, and 68.0% with a gain of 32. The two methods that average models do so after every five steps.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch.nn.utils import parameters_to_vector

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.training import METHODS, Setting
from dopafed.simulation.shares import share_out
from dopafed_common.display import silent
from dopafed_common.models.networks import build
from dopafed_common.places import cache_folder

STUDY = Path(__file__).parents[1] / "examples" / "dopamine-resnet.toml"
LOCAL_STEPS = 5
# The paper's figure for each method. The others have no noise.
EPSILONS = {"dopafed": 10.8, "central-dp": 9.1, "parallel-dp": 19.0}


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
    trainer = compared.trainer(terms)
    first = build(terms.model, terms.outputs)
    start = parameters_to_vector(first.backbone.parameters()).detach().clone()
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
