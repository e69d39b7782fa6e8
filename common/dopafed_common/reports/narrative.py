"""What a study did, in sentences, and in which rounds each hospital took part.

The summary, the report, the methods text and the model card all take their sentences about the study's course from
here. Each is made from the result's history. The study's plan gives only settings, and the numbers that were planned.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from scipy.special import expit, logit

from dopafed_common.reports.result import OwnReleases, Result, Stretch
from dopafed_common.reports.scores import in_words
from dopafed_common.study import describe
from dopafed_common.study.guarantee import ONLY_SCORES
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.classes import ClassPredictor
from dopafed_common.tasks.clinical import at_threshold
from dopafed_common.tasks.scores import HELD_OUT, PrivateScores

NOT_SCORED = "Not scored: the server had no test images to use, and no evaluation at the hospitals was completed."


def notices(result: Result, *, live: bool = False) -> list[str]:
    """Return what a reader must know before the scores. A `live` study is still running."""
    if live:
        return _missing_cards(result)
    found = []
    if result.rounds.unused:
        unused = _count(result.rounds.unused, "round", "rounds")
        found.append(f"The study was finished early, with {unused} unused. The stated ε is that of all planned rounds.")
    found += _missing_cards(result)
    if result.test_set == "changed":
        found.append("The server's test set was changed after the study began. The scores are on the changed one.")
    if result.test_set == "missing":
        found.append("The server's test set was missing or unreadable at the end, so nothing was scored on it.")
    if result.validation:
        found.append(f"This study trained nothing. {_trainers(result)}")
    if result.was_changed:
        found.append(f"This model was changed after it was scored: {decision(result)}.")
    return found


def _missing_cards(result: Result) -> list[str]:
    noisier = [span for span in result.history if span.noise_factor > 1]
    if not noisier:
        return []
    rounds = _count(sum(span.length for span in noisier), "round", "rounds")
    return [
        f"In {rounds}, hospitals lacked each other's cards, and the noise was "
        f"up to {max(span.noise_factor for span in noisier):.2f} times as large. The intervals allow for that."
    ]


def facts(terms: Terms, result: Result) -> dict[str, str]:
    """Return the study's facts by subject, without those of a stage that made nothing."""
    found = describe.facts(terms, [stage.name for stage in terms.stages if not result.completed(stage.name)])
    if result.validation and "By the server's word" in found:
        found["By the server's word"] = _trainers(result)
    if result.was_changed:
        found |= result.task.words.facts(result.classes)
    took_part = len(result.contributors())
    if took_part < result.hospitals:
        found["Hospitals"] = f"{took_part} of the {result.hospitals} that the study named were in a completed round"
    return found


def methods(terms: Terms, result: Result) -> str:
    """Return the methods paragraph of a paper."""
    software = ", ".join(f"{name} {version}" for name, version in result.versions.items()) or "dopafed"
    sentences = [
        _setting(result),
        *(_stage(terms, result, stage.name) for stage in terms.stages),
        _test_scores(result),
        *notices(result),
        f"In all, {_count(result.rounds.done, 'round was', 'rounds were')} completed and {result.rounds.lost:,} lost.",
        *_privacy(result),
        f"The server ran {software}.",
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def decision(result: Result) -> str:
    """Return what `calibrate` changed, with the rates that the released counts give each threshold."""
    parts = [
        f"{name} from a probability of {threshold:.4g}, {_rates(result, name, threshold)}"
        for name, threshold in zip(result.classes, result.thresholds or (), strict=False)
        if threshold
    ]
    if result.calibration:
        parts.append("the probabilities are recalibrated")
    return "; ".join(parts)


def words_on_probabilities(terms: Terms, result: Result) -> str | None:
    """Return how far the model's probabilities can be read as risks, or None if it gives no probabilities."""
    if result.calibration:
        return "Its probabilities were recalibrated on noisy counts, and hold only for patients like the counted ones."
    if terms.model.balanced:
        return (
            "Its probabilities are shifted as if all classes were equally common, so they overstate the risk of a "
            "rare one."
        )
    return "Its probabilities are not calibrated risks." if result.task.words.answers == "probabilities" else None


def about_weights(terms: Terms) -> str:
    """Return how the weights of the input columns are to be read."""
    earlier = " It leaves out the noise of the earlier model." if terms.start_from else ""
    return (
        f"A weight is what the change adds to {terms.model.task.words.effect}, with all else the same. The noise has "
        f"moved it by less than its margin, at least 19 times in 20.{earlier} The margin leaves out the chance of who "
        "the patients were. Columns that go together share their weight, and a weight shows no cause. Clipping can "
        "double the weights and a short training shrinks them, so rely on their signs and their ratios."
    )


def _rates(result: Result, name: str, threshold: float) -> str:
    bins = result.evaluation.bins.get(name) if isinstance(result.evaluation, PrivateScores) else None
    # With one label and more classes, a recalibrated probability also depends on those of the other classes.
    predictor = result.task.predictor
    is_exclusive = isinstance(predictor, ClassPredictor) and predictor.is_exclusive
    is_mixed = result.calibration and len(result.classes) > 2 and is_exclusive
    if bins is None or is_mixed:
        return "whose sensitivity and specificity are not known until the model is scored again"
    if result.calibration:
        slope, intercept = result.calibration[result.classes.index(name)]
        threshold = float(expit((logit(threshold) - intercept) / slope))
    point = at_threshold(bins, threshold)
    return (
        f"where the released counts give a sensitivity of {in_words('accuracy', point.sensitivity)} and a "
        f"specificity of {in_words('accuracy', point.specificity)}"
    )


def _trainers(result: Result) -> str:
    """Say whether a validated model was trained on the scored patients.

    A simulated hospital is only a share of some data, so there the files tell, and not the hospitals' names.
    """
    assert result.validation is not None
    if not result.is_simulated:
        scorers = result.contributors("evaluation")
        trained_at = [name for name in result.validation.trained_at if name in scorers]
        if result.validation.trained_at and not trained_at:
            return "No hospital that is known to have trained the model took part in scoring it."
        return result.validation.model_copy(update={"trained_at": trained_at}).trainers
    if result.shared_files:
        files = _count(result.shared_files, "scored file was", "scored files were")
        return f"{files} also in the study that trained the model, so its scores lean high."
    if result.shared_files is None:
        return "It is not known whether the model was trained on the scored patients. If it was, its scores lean high."
    return "None of the scored files was among those that the model was trained on."


def _setting(result: Result) -> str:
    took_part = len(result.contributors())
    hospitals = f"{took_part} hospitals"
    if took_part < result.hospitals:
        hospitals = f"{took_part} of {result.hospitals} invited hospitals"
    if result.is_simulated:
        return (
            f"A federated study of {hospitals} was simulated on one machine. Classes, ranges and groups that its study "
            "file did not declare were read from the data, which the guarantee does not cover."
        )
    return f"{hospitals} took part in a federated study, in which no image or label left a hospital."


def _stage(terms: Terms, result: Result, name: str) -> str:
    stage, unit, done = terms.stage(name), result.privacy.unit, result.completed(name)
    if not done:
        return _MISSED[name]
    who, rounds = _who(result, name), _count(done, "round", "rounds")
    planned = f" ({stage.rounds:,} were planned)" if done < stage.rounds else ""
    method = terms.model.task.words.methods.get(name, "")
    if name == "survey":
        return f"{who} counted their {unit}s by {_listed(['label', *terms.columns])}, in {rounds}{planned}.{method}"
    if name == "training":
        return (
            f"{who} trained {terms.model.words_with_size}, for {rounds} of "
            f"DP-SGD{planned}, with a sampling rate of {stage.sampling_rate:g}, a clipping bound of {stage.bound:g} "
            f"and a noise multiplier of {stage.noise_multiplier:.2f}.{_columns(terms)}{method}"
        )
    if name == "voting" and terms.distillation:
        return (
            f"{who} had their teachers cast noisy votes on {terms.distillation.pool.images:,} public images, in "
            f"{rounds}{planned}, from which a {terms.distillation.student.network} student was trained."
        )
    if name == "evaluation" and terms.evaluation:
        by = f", also by {terms.evaluation.by}" if terms.evaluation.by else ""
        did = f"measured performance on {unit}s whom each had held out from training"
        if terms.validation:
            did = f"scored a finished model, {terms.model.words}, on their {unit}s"
        return (
            f"{who} {did}, in {rounds}{planned}. Those scores were computed from noisy sums{by}, and their 95% "
            f"intervals include noise and sampling.{method}"
        )
    return ""


def _columns(terms: Terms) -> str:
    if not terms.model.inputs:
        return ""
    return (
        f" The input columns were {_listed(list(terms.model.inputs))}. They were centred and scaled by noisy "
        "histograms, and a missing value counted as its column's mean."
    )


_MISSED = {
    "survey": "A survey was planned, but none of its rounds was completed, so nothing was counted.",
    "statistics": "No round of the first statistics was completed, so training could not use them.",
    "training": "Training was planned, but none of its rounds was completed, so no model was trained by DP-SGD.",
    "voting": "Distillation was planned, but no round of voting was completed, so there is no student.",
    "evaluation": "The planned evaluation at the hospitals did not take place: none of its rounds was completed.",
}


def _who(result: Result, stage: str) -> str:
    """Return the subject of a sentence about a stage."""
    count = len(result.contributors(stage))
    fewest = min(len(span.hospitals) for span in result.history if span.stage == stage and not span.lost)
    subject = "The hospitals" if count == len(result.contributors()) else f"{count} of the hospitals"
    return subject if fewest == count else f"{subject}, at least {fewest} in each round,"


def _test_scores(result: Result) -> str:
    tests = {"model": result.test, "student": result.student.test}
    exact = {name: test for name, test in tests.items() if test and test.source != HELD_OUT}
    if not exact:
        return ""
    test = next(iter(exact.values()))
    examples = _count(test.images or 0, f"test {test.per}", f"test {test.per}s")
    return f"The server scored the {' and the '.join(exact)} exactly, on {examples} ({test.source})."


def _privacy(result: Result) -> list[str]:
    privacy, unit = result.privacy, result.privacy.unit
    others = f" together with up to {privacy.colluders} of the hospitals" if privacy.colluders else " alone"
    sentences = [
        f"Each hospital bounded every {unit}'s effect on its sum, added its share of discrete Gaussian noise, and sent "
        "the sum under pairwise masks, so that the server could read only the total.",
        f"The whole study is (ε = {privacy.epsilon:g}, δ = {privacy.delta:g})-differentially private for adding or "
        f"removing one {unit}, by a privacy loss distribution accountant, against the server{others}.",
    ]
    if unit != "patient":
        sentences.append(f"A patient with several {unit}s is protected less.")
    if privacy.start_from:
        sentences.append("It does not cover the earlier model that training began from.")
    if privacy.validated:
        sentences.append(ONLY_SCORES)
    if privacy.trusts_superlink:
        sentences.append("It assumes that the operator of the Flower SuperLink shipped dopafed's code.")
    sentences.append(
        f"The guarantee does not cover more colluders, a patient at more than {privacy.hospitals_per_patient} of the "
        "hospitals or under two ids, what a hospital's overloaded machine shows through its timing, the server's own "
        "images, or settings that were chosen by looking at private data."
    )
    return sentences


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


@dataclass(frozen=True)
class Participation:
    """The rounds in which a hospital released a sum, as far as the server can know or as its own ledger records."""

    hospital: str
    released: list[Stretch]
    unanswered: list[Stretch] = field(default_factory=list)
    """No usable answer reached the server. The hospital may still have recorded one, and sent it."""
    unrecorded: list[Stretch] = field(default_factory=list)
    """The server has no record of who answered."""
    failed: list[Stretch] = field(default_factory=list)
    is_from_ledger: bool = False

    def count(self, stage: str | None = None) -> tuple[int, int]:
        """Return the fewest and the most sums that the hospital can have released, in one stage or in all."""
        sure, unsure = (
            sum(stretch.length for stretch in stretches if stage in (None, stretch.stage))
            for stretches in (self.released, self.unanswered + self.unrecorded)
        )
        return sure, sure + unsure

    def count_words(self, stage: str | None = None) -> str:
        """Return that count in words, such as "7", "6 or 7" or "4 to 7"."""
        fewest, most = self.count(stage)
        if fewest == most:
            return f"{fewest:,}"
        link = "or" if most == fewest + 1 else "to"
        return f"{fewest:,} {link} {most:,}"


def participation(result: Result, hospital: str, own: OwnReleases | None = None) -> Participation:
    """Return a hospital's rounds by the result's history, or by `own` if that is this hospital's ledger."""
    if own and own.hospital == hospital:
        return Participation(hospital, own.released, failed=own.failed, is_from_ledger=True)
    asked = [span for span in result.history if hospital in span.hospitals]
    return Participation(
        hospital,
        released=Stretch.joined(span for span in asked if not span.lost or hospital in (span.answered or [])),
        unanswered=Stretch.joined(
            span for span in asked if span.answered is not None and hospital not in span.answered
        ),
        unrecorded=Stretch.joined(span for span in asked if span.lost and span.answered is None),
    )
