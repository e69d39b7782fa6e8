"""Membership inference on finished models, by likelihood ratios (Carlini et al., arXiv:2112.03570).

Many models train, each on a random half of the patients. Each is attacked in turn, and the others tell the attacker how
sure a model is of a patient's labels with and without that patient.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import auc, roc_curve

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.training import METHODS, Setting
from dopafed.simulation.shares import share_out
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.display import Progress, Shown
from dopafed_common.errors import UserError
from dopafed_common.models.classifier import Classifier
from dopafed_common.places import cache_folder
from dopafed_common.privacy.stage import Unit
from dopafed_common.schema import Document
from dopafed_common.study.guarantee import guarantee
from dopafed_common.tasks.task import Task

_FALSE_ALARMS = 0.01
_MIN_PATIENTS = 20
# Without noise to limit it, a model would be trained for longer.
_CASES = {"dopafed": Setting(), "central": Setting(rounds=3)}


class Exposure(Document):
    """How useful one kind of model is, and how much the attack learns from it."""

    accuracy: float
    """The models' mean accuracy on the test split."""
    auc: float
    found: float
    """The share of members that the attacker finds, at `false_alarms`."""


class Membership(Document):
    """The attack's results on private models, and on models that were trained without privacy."""

    format: Literal[1] = 1
    claimed: float
    delta: float
    unit: Unit
    patients: int
    models: int
    false_alarms: float
    most_found: float
    """The largest share that the claim lets any attacker find."""
    private: Exposure
    not_private: Exposure


def audit_membership(
    data: Path,
    study: Path | None,
    hospitals: int | None,
    changes: Mapping[str, Any],
    reading: Mapping[str, Any],
    models: int,
    device: str,
    progress: Progress,
) -> Shown:
    """Train so many models on `data` with the study's noise and as many without, and attack them all."""
    options = ReadOptions.checked(dict(reading), "The command")
    shared = share_out(data, study, hospitals, "iid", changes, reading=options)
    if shared.plan.distillation:
        raise UserError("--membership attacks trained models. Take [distillation] out of the study file.")
    compared = ComparisonData.of(shared, cache_folder(), device, progress)
    terms, cohort, test = compared.terms(compared.plan.privacy.epsilon), compared.cohort, compared.test
    task = terms.model.task
    if not task.labels.are_names:
        raise UserError(f"Membership inference is for classes, and not for {task.name}. The canaries test any task.")
    if len(cohort.groups) < _MIN_PATIENTS:
        raise UserError(f"Membership inference needs at least {_MIN_PATIENTS} training {terms.privacy.unit}s.")
    trainer = compared.trainer(terms)
    random = np.random.default_rng(compared.plan.training.seed)
    exposures = {}
    members = random.random((models, len(cohort.groups))) < 0.5
    for method in (method for method in METHODS if method.key in _CASES):
        confidence, accuracies = [], []
        for done, chosen in enumerate(members, 1):
            (model,) = trainer.models(terms, method, _CASES[method.key], [np.flatnonzero(chosen)], random)
            confidence.append(_confidence(task, model, compared))
            accuracies.append(
                dict(task.metrics.score(model.outcomes(test.inputs), test.targets, terms.classes, "test"))["accuracy"]
            )
            progress(f"Training: {method.name}", done, models)
        area, found = attacked(np.array(confidence), members)
        exposures[method.key] = Exposure(accuracy=float(np.mean(accuracies)), auc=area, found=found)
    stated = guarantee(terms)
    result = Membership(
        claimed=stated.epsilon,
        delta=stated.delta,
        unit=stated.unit,
        patients=len(cohort.groups),
        models=models,
        false_alarms=_FALSE_ALARMS,
        most_found=min(1.0, math.exp(min(stated.epsilon, 50)) * _FALSE_ALARMS + stated.delta),
        private=exposures["dopafed"],
        not_private=exposures["central"],
    )
    return Shown(result.model_dump(mode="json"), words=_in_words(result))


def _confidence(task: Task, model: Classifier, compared: ComparisonData) -> NDArray[np.float64]:
    """Return for each patient the mean log-odds that the model gives their true labels."""
    cohort = compared.cohort
    probabilities = np.nan_to_num(model.classify(cohort.inputs.numpy())).astype(np.float64).clip(1e-30)
    truth = np.array([task.objective.output_targets(label, probabilities.shape[1]) for label in cohort.labels.numpy()])
    if task.objective.link == "softmax":
        images = np.log((probabilities * truth).sum(axis=1) / (probabilities * (1 - truth)).sum(axis=1))
    else:  # A finding that is unknown counts as zero.
        log_odds = np.log(probabilities / (1 - probabilities).clip(1e-7))
        images = np.nan_to_num(log_odds * (2 * truth - 1)).mean(axis=1)
    return np.array([images[group].mean() for group in cohort.groups])


def attacked(confidence: NDArray[np.float64], members: NDArray[np.bool_]) -> tuple[float, float]:
    """Return the attack's AUC, and the share of members that it finds. Both arrays are models × patients."""
    ratios = []
    for target, seen in enumerate(confidence):
        others, knew = np.delete(confidence, target, axis=0), np.delete(members, target, axis=0)
        inside, outside = (np.ma.array(others, mask=mask).mean(axis=0).filled(np.nan) for mask in (~knew, knew))
        variance = np.square(others - np.where(knew, inside, outside)).mean(axis=0) + 1e-12
        ratios.append(np.nan_to_num((seen - (inside + outside) / 2) * (inside - outside) / variance))
    false_alarms, found, _ = roc_curve(members.ravel(), np.ravel(ratios), drop_intermediate=False)
    return float(auc(false_alarms, found)), float(found[false_alarms <= _FALSE_ALARMS].max())


def _in_words(found: Membership) -> str:
    rows = {f"Private, ε = {found.claimed:g}": found.private, "Not private": found.not_private}
    return "\n".join(
        [
            f"Membership inference on {found.models} models of each kind, each trained on a random half of "
            f"{found.patients:,} {found.unit}s.",
            f"{'':22}Accuracy  Attack's AUC  Members found at {found.false_alarms:.0%} false alarms",
            *(f"{name:22}{row.accuracy:<10.1%}{row.auc:<14.3f}{row.found:.1%}" for name, row in rows.items()),
            f"Guessing has an AUC of 0.5 and finds {found.false_alarms:.0%}. The claim lets no attacker find more than "
            f"{found.most_found:.1%}.",
        ]
    )
