"""`adapt`: from a finished study and a hospital's own patients to a run folder with its own model.

The three models are scored on the same patients, whom none of them has trained on where that can be known. The
saved model is the scored one, and is not fitted again with them. A paired bootstrap over those patients then gives
the verdict on which model to use.
"""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dopafed_client.adaptation.fitting import MIN_PATIENTS, Examples, numbered
from dopafed_client.adaptation.models import adapter_for
from dopafed_client.adaptation.patients import Image, LocalImages, node_of, of_approval, of_data, was_approved
from dopafed_common.data.read_options import AS_FOUND, ReadOptions
from dopafed_common.display import Progress, Shown
from dopafed_common.errors import UserError
from dopafed_common.inference.prediction import model_path
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.description import read_private_model
from dopafed_common.places import cache_folder
from dopafed_common.reports.adaptation import MODELS, Adaptation, Difference, Verdict
from dopafed_common.reports.folder import read_result, read_study, report_of, write_adaptation
from dopafed_common.study.terms import Study
from dopafed_common.tasks.exact_scoring import Draws, Resampled, intervals, resampled

# With fewer patients, a bootstrap's intervals are too narrow to decide by.
_MIN_PATIENTS_TO_DECIDE = 20


def adapt_run(
    run: Path,
    data: Path | None,
    folder: Path,
    options: ReadOptions,
    student: bool,
    alone: bool,
    device: str,
    progress: Progress,
) -> Shown:
    """Fit a hospital's own model, write it as the run folder `folder`, and return its adaptation.json.

    `data` may be None if `run` lies in a node's home, which knows the study's files and who was held out.
    """
    study, node = read_study(run, read_result(run).digest), node_of(run)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose another --out.")
    approver = node if node and was_approved(node, study) else None
    if data is not None:
        images = of_data(data, options, study, approver)
    elif approver is None:
        raise UserError(f"{run} is not a study that was approved in a node's home. Give the hospital's DATA after it.")
    elif options != AS_FOUND:
        raise UserError("The options for reading data need DATA. Without it, the study's own labels are used.")
    else:
        images = of_approval(approver, study)
    count = _count_patients(images.training)
    if count < MIN_PATIENTS or not images.scored:
        raise UserError(
            f"Adapting needs at least {MIN_PATIENTS} patients to train on and one to score, and there are {count} "
            f"and {_count_patients(images.scored)}. {' '.join(images.notes)}".strip()
        )
    # A node's home keeps features only for open studies.
    machine = replace(node.machine(device), cache=None) if node else Machine(cache_folder() / "hospitals", device)
    description, content = read_private_model(model_path(run, student))
    if description.model.thresholds or description.model.calibration:
        raise UserError(
            f"The model in {run} has thresholds or a calibration of its own. Adapt the run that it is from."
        )
    shared = Classifier(description.model, description.classes, content, machine)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    adaptation, model = _adapted(study, shared, images, "alone" if alone else "adapted", progress)
    write_adaptation(folder, adaptation, model.encoded())
    return Shown(json.loads(adaptation.encoded()), page=report_of(folder))


def _count_patients(images: Sequence[Image]) -> int:
    return len({image.patient or image.path for image in images})


def _adapted(
    study: Study, shared: Classifier, images: LocalImages, saved: str, progress: Progress
) -> tuple[Adaptation, Classifier]:
    """Fit and score the three models. Return the report, and the model that `saved` names."""
    adapter = adapter_for(shared)

    def examples(side: Sequence[Image], quick: bool) -> Examples:
        paths, targets = [image.path for image in side], [image.target for image in side]
        patients = numbered([image.patient or image.path for image in side])
        return adapter.read(paths, targets, patients, quick=quick, progress=progress)

    task, terms, patients = shared.task, study.terms, _count_patients(images.scored)
    training, scored = examples(images.training, quick=True), examples(images.scored, quick=False)
    heads = adapter.fit(training)
    outcomes = dict(zip(heads, adapter.outcomes(list(heads.values()), scored, in_full=True), strict=True))
    draws = resampled(task, scored.labels, scored.patients, outcomes)
    scores = {}
    for name, own in outcomes.items():
        plain = shared.score(own, scored.labels.tolist(), images.source, terms.ordered)
        scores[name] = plain.model_copy(update={"intervals": intervals(draws[name])})
    notes = list(images.notes)
    is_seen = (training.targets == 1).any(axis=0)
    lacking = list(itertools.compress(terms.classes, ~is_seen)) if task.labels.are_names else []
    if lacking:
        notes.append(
            f"No training image here has {', '.join(lacking)}. The adapted model learns that this is rare, and may "
            "miss it where the shared model finds it."
        )
    if terms.start_from:
        notes.append(
            "The study began from an earlier model. If that trained on the scored patients, two scores lean high."
        )
    if terms.privacy.hospitals_per_patient > 1:
        notes.append("A patient who is scored here may have trained the study at another hospital.")
    takes = shared.spec.fixed_input.summary_words, "the input columns" if shared.spec.inputs else ""
    adaptation = Adaptation(
        study=terms.name,
        digest=study.digest,
        classes=terms.classes,
        ordered=terms.ordered,
        saved=saved,
        head=" and ".join(filter(None, takes)),
        weight_of_shared=round(heads["adapted"].weight_of_shared, 4),
        unit="patient" if images.scored[0].patient else shared.spec.input.per.unit,
        trained_on=_count_patients(images.training),
        scored_on=patients,
        verdict=verdict(
            draws, task.metrics.main_measure(shared.spec.balanced and bool(terms.optimiser.balance)), patients
        ),
        notes=notes,
        alone=scores["alone"],
        shared=scores["shared"],
        adapted=scores["adapted"],
    )
    return adaptation, adapter.saved(heads[saved])


def verdict(draws: Draws, measure: str, patients: int) -> Verdict:
    """Say which model to use, from bootstrap draws of their scores on the same `patients`.

    The adapted model is advised unless another is clearly better, since it can become either of the others.
    """
    if measure not in draws["adapted"]:
        measure = next(iter(draws["adapted"]))
    adapted = draws["adapted"][measure]
    about = adapted.measure
    gains = {}
    for other in ("alone", "shared"):
        theirs = draws[other][measure]
        # The extra patient of each draw is right with one of the two models, and wrong with the other.
        worth = max(adapted.down + adapted.up, theirs.down + theirs.up)
        if not about.is_share:
            worth /= 2  # Such a score's leverage is that of two patients.
        value, differences = about.sign * (adapted.value - theirs.value), about.sign * (adapted.draws - theirs.draws)
        ends = Resampled(about._replace(is_share=False), value, differences, worth, worth).interval()
        gains[other] = Difference(value=value, interval=[about.rounded(end) for end in ends])
    decides = patients >= _MIN_PATIENTS_TO_DECIDE
    beaten = [other for other, gain in gains.items() if decides and gain.interval[0] > 0]
    better = [other for other, gain in gains.items() if decides and gain.interval[1] < 0]
    use = min(better, key=lambda other: gains[other].value, default="adapted")
    name = about.in_a_sentence
    higher = "higher" if about.sign > 0 else "lower"
    if use == "shared":
        words = f"Use the shared model: its {name} is clearly {higher} than the adapted model's, and it is private."
    elif use == "alone":
        words = (
            f"The shared model does not help here: {MODELS[use]} has a clearly {higher} {name}. Save it with --alone."
        )
    elif len(beaten) == len(gains):
        words = f"Use the adapted model: its {name} is clearly {higher} than that of both others."
    elif beaten == ["shared"]:
        words = (
            f"Use the adapted model: its {name} is clearly {higher} than the shared model's. These patients cannot "
            "tell whether it is better than training alone."
        )
    else:
        use = "shared" if gains["shared"].value <= 0 else use
        opening = (
            f"Joining paid off, since the adapted model's {name} is clearly {higher} than alone. These patients cannot "
            "tell it from the shared model"
            if beaten
            else "These patients cannot tell the three models apart"
        )
        advice = (
            "use the shared model, which is private" if use == "shared" else "the adapted model is the better guess"
        )
        words = f"{opening}, so {advice}."
    return Verdict(
        use=use, is_clear=bool(better) or len(beaten) == len(gains), words=words, measure=measure, gains=gains
    )
