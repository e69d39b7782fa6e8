"""Segmenting images and volumes.

    python bench/segmentation.py DATA_FOLDER [--runs 5] [--only polyps] [--alone]
    python bench/segmentation.py DATA_FOLDER --sites
    python bench/segmentation.py DATA_FOLDER --choose [--image-size 224]
    python bench/segmentation.py DATA_FOLDER --own-step [--only hippocampus]

The first command trains the default study several times, and scores the test split. bench/glioma_sequences.py writes
`glioma-3`. --alone also scores what each hospital learns alone, without noise. --sites makes a hospital of each of
glioma's real sites, and scores each on its own test patients. With --choose, the test split plays no part: fifths of
the training images of polyps are scored in turn, as `dopafed compare` trains, for the default recipe and for its
neighbours. bench/voxels.py does that for volumes, and --own-step for the step of a hospital's own model.

The table was measured without the discount in the loss.

| Dice by --choose | polyps |
|---|---|
| The default | 0.810 |
| No filter along the edges | 0.803 |
| A filter twice as wide | 0.796 |
| No colour | 0.810 |
| Half the step | 0.810 |
| Twice the step | 0.805 |
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from dopafed.simulation.comparison.data import FIFTHS, ComparisonData
from dopafed.simulation.comparison.runs import averaged, joining
from dopafed.simulation.comparison.training import DOPAFED, Setting
from dopafed.simulation.shares import share_out
from dopafed_common.display import silent
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models import segmenter as segmenter
from dopafed_common.places import cache_folder
from dopafed_common.reports.adaptation import by_hospital
from dopafed_common.reports.scores import as_table
from in_process import in_words, scores_on_the_test_split


class Setup(NamedTuple):
    hospitals: int
    budgets: tuple[float, ...]
    changes: dict[str, Any] = {"task": "segmentation"}  # noqa: RUF012


DATA = {
    "polyps": Setup(10, (1, 3)),
    "glioma": Setup(4, (8,)),
    "glioma-3": Setup(4, (8,), {"task": "segmentation", "model.channels": ["FLAIR", "T1", "T1c"]}),
    "hippocampus": Setup(4, (3,), {"task": "segmentation", "mask_values": {"anterior": 1, "posterior": 2}}),
    "nodules": Setup(4, (3,), {"task": "segmentation", "classes": ["nodule"]}),
}
IN_USE: dict[str, dict[str, float]] = {
    "no filter": {"_RADIUS": 0.0},
    "a filter twice as wide": {"_RADIUS": 2 * segmenter._RADIUS},
}


def data_of(folder: Path, hospitals: int | None, partition: str, changes: dict[str, Any]) -> ComparisonData:
    shared = share_out(
        folder, None, hospitals, partition, DATA[folder.name].changes | {"evaluation.share": 0, **changes}
    )
    return ComparisonData.of(shared, cache_folder(), "cpu", silent)


def choose(folder: Path, image_size: int | None) -> None:
    hospitals, budgets, _ = DATA[folder.name]
    compared = data_of(folder, hospitals, "iid", {"model.image_size": image_size})
    records = share_out(folder, None, hospitals, "iid", {"task": "segmentation"}).shares.values()
    sources, folds = [record.path for share in records for record in share], []
    for fold in map(compared.validation, range(FIFTHS)):
        held = sorted(set(range(len(sources))) - set(compared.images_of(np.concatenate(fold.shares))))
        reader = InputReader(compared.model.scored_input, compared.machine, quick=True)
        folds.append((fold.shares, reader.read([sources[place] for place in held], private=True)))

    def show(name: str, setting: Setting, in_use: dict[str, dict[str, float]], **changes: float) -> None:
        terms = replace(compared, model=compared.model.model_copy(update=changes)).terms(budgets[-1])
        trainer, random = compared.trainer(terms), np.random.default_rng(0)
        models = [trainer.models(terms, DOPAFED, setting, shares, random)[0] for shares, _ in folds]
        for title, constants in {name: {"_FLAT": segmenter._FLAT}, **in_use}.items():
            with patch.multiple(segmenter, **constants):
                found = [model.network.outcomes(scans, False) for model, (_, scans) in zip(models, folds, strict=True)]
            dice = dict(models[0].score(np.concatenate(found), [], "validation", False))["dice"]
            print(f"| {folder.name} | {title} | {dice:.3f} |", flush=True)

    show("default", Setting(), IN_USE)
    show("half the step", Setting(step=0.5), {})
    show("twice the step", Setting(step=2), {})
    show("no colour", Setting(), {}, colour=0.0)


def choose_own_step(folder: Path) -> None:
    hospitals, budgets, _ = DATA[folder.name]
    compared = data_of(folder, hospitals, "iid", {})
    terms, fold = compared.terms(budgets[-1]), compared.validation(0)
    (model,) = compared.trainer(terms).models(terms, DOPAFED, Setting(), fold.shares, np.random.default_rng(0))
    for factor in (1, 1 / 3, 3):
        with patch.object(type(model.network), "own_step", factor * model.network.own_step):
            ((_, rows),) = by_hospital(joining(compared, fold, model))
        print(f"{factor:.2g} times the step", *as_table(rows), sep="\n")


def beside_alone(compared: ComparisonData, epsilon: float, runs: int) -> None:
    terms, random = compared.terms(epsilon), np.random.default_rng()
    trainer, test = compared.trainer(terms), compared.test
    models = (trainer.models(terms, DOPAFED, Setting(), test.shares, random)[0] for _ in range(runs))
    for caption, rows in by_hospital(averaged([joining(compared, test, model) for model in models])):
        print(caption, *as_table(rows), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=DATA)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--choose", action="store_true")
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--own-step", action="store_true")
    parser.add_argument("--sites", action="store_true")
    arguments = parser.parse_args()
    if arguments.sites:
        return beside_alone(data_of(arguments.data / "glioma", None, "column:site", {}), 8, arguments.runs)
    if arguments.own_step:
        return choose_own_step(arguments.data / (arguments.only or "hippocampus"))
    if arguments.choose:
        return choose(arguments.data / "polyps", arguments.image_size)
    for name, (hospitals, budgets, _) in DATA.items():
        if arguments.only not in (None, name) or not (arguments.only or (arguments.data / name).exists()):
            continue
        compared = data_of(arguments.data / name, hospitals, "iid", {"model.image_size": arguments.image_size})
        for epsilon in budgets:
            scores = scores_on_the_test_split(compared, epsilon, arguments.runs)
            print(f"| {name} | ε = {epsilon} | {in_words(scores, 'dice', 'iou', 'surface_distance')} |", flush=True)
        if arguments.alone:
            beside_alone(compared, budgets[-1], 1)


if __name__ == "__main__":
    main()
