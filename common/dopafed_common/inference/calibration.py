"""`calibrate`: a model with a chosen threshold, or with recalibrated probabilities. It uses only released counts."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit, logit

from dopafed_common.data.text import class_key
from dopafed_common.display import Shown
from dopafed_common.errors import UserError
from dopafed_common.inference.prediction import machine_beside, require_empty
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.description import read_private_model
from dopafed_common.reports.folder import MODEL, read_result, read_study, write_run
from dopafed_common.reports.narrative import decision
from dopafed_common.reports.result import Result
from dopafed_common.tasks.classes import ClassPredictor
from dopafed_common.tasks.clinical import of_noisy_bins, recalibration
from dopafed_common.tasks.scores import Levels, ScoreBins


def calibrate(
    run_dir: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    of: str | None = None,
    specificity: float | None = None,
    sensitivity: float | None = None,
    threshold: float | None = None,
    probabilities: bool = False,
) -> dict[str, Any]:
    """Write the run folder `out`, and return the model's `thresholds` and `calibration`. It costs no ε.

    `of` is the class that the threshold is for. With `probabilities`, they are recalibrated first. The result's
    `decision` says in words what changed, with each threshold's sensitivity and specificity.
    """
    run, folder, result = Path(run_dir), Path(out), read_result(Path(run_dir))
    levels = {key: one for key, one in (("specificity", specificity), ("sensitivity", sensitivity)) if one is not None}
    predictor = result.task.predictor
    if not isinstance(predictor, ClassPredictor) or not result.has_model:
        raise UserError("Only a trained model of classes or findings has thresholds and probabilities.")
    if result.thresholds or result.calibration:
        raise UserError(f"The model in {run} has been changed so already. Begin from the run that it is from.")
    chosen = len(levels) + (threshold is not None)
    if chosen > 1 or not (chosen or probabilities):
        raise UserError("Give one of --specificity, --sensitivity and --threshold, or --probabilities, or both.")
    if levels and probabilities and len(result.classes) > 2 and predictor.is_exclusive:
        raise UserError("With more than two classes, recalibrating moves a threshold's rates. Do one of the two.")
    require_empty(folder, "--out")
    lines = _recalibrations(result, predictor) if probabilities else {}
    thresholds: dict[str, float | None] = dict.fromkeys(result.classes)
    for name in _classes(result, predictor, of) if chosen else ():
        if levels:
            found = of_noisy_bins(_bins(result, name), Levels.checked(levels, "The command"))
            slope, intercept = lines.get(name, (1, 0))
            own = (found.at_specificity if specificity else found.at_sensitivity).threshold
            threshold = float(np.clip(expit(slope * logit(own) + intercept), 1e-9, 1))
        thresholds[name] = threshold
    keys = {"thresholds": list(thresholds.values()) if chosen else None, "calibration": list(lines.values()) or None}
    description, content = read_private_model(run / MODEL)
    spec = description.model.checked(description.model.model_dump() | keys, "The threshold")
    model = Classifier(spec, description.classes, content, machine_beside(run))
    changed = result.model_copy(update={**keys, "was_changed": True, "student": type(result.student)()})
    write_run(folder, read_study(run, result.digest), {MODEL: model.encoded()}, changed)
    words = decision(changed)
    return Shown({**keys, "decision": words}, words=words)


def _recalibrations(result: Result, predictor: ClassPredictor) -> dict[str, list[float]]:
    """Fit a slope and an intercept for each class's log-odds."""
    if not predictor.is_exclusive or len(result.classes) > 2:
        return {name: recalibration(_bins(result, name)) for name in result.classes}
    # The model divides the two probabilities by their sum. Only if one line mirrors the other is that sum 1, so that a
    # threshold which is carried along its class's line keeps its rates.
    first, second = result.classes
    slope, intercept = recalibration(_bins(result, first))
    return {first: [slope, intercept], second: [slope, -intercept]}


def _classes(result: Result, predictor: ClassPredictor, name: str | None) -> list[str]:
    """Return the classes that get a threshold: the one that is named, or by default every finding."""
    if name is None and not predictor.is_exclusive:
        return result.classes
    found = [one for one in result.classes if class_key(one) == class_key(name or "")]
    if not found:
        raise UserError(f"Name the class that the threshold is for, with --class: {', '.join(result.classes)}.")
    return found


def _bins(result: Result, name: str) -> ScoreBins:
    bins = getattr(result.evaluation, "bins", {}).get(name)
    if bins is None:
        cause = "the noise drowns them" if result.evaluation else "the study had no evaluation at the hospitals"
        raise UserError(
            f"There are no released counts of {name!r}, since {cause}. Validate the model, or use --threshold."
        )
    return bins
