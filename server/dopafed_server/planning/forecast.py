"""`study plan`: what a plan would cost and whether it is worth doing, before anything is proposed.

The plan becomes a study with stand-ins for the hospitals' keys. Training is judged by one ratio of signal to noise, and
the evaluation by the intervals that a typical model's counts would get. `Forecast` is what `--json` prints, and
`in_words` says the same in sentences.
"""

import bisect
import math
import secrets
from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.inputs.machine import Machine
from dopafed_common.models.families import NoiseCost
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import build
from dopafed_common.privacy.stage import Stage
from dopafed_common.schema import Document, unset
from dopafed_common.stages.table import SURVEY
from dopafed_common.study.describe import describe
from dopafed_common.study.guarantee import Guarantee, guarantee, noise_of_mean
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.private_scoring import Z_95
from dopafed_common.tasks.scores import Estimate, Figure, KappaEstimate, Measure, PrivateScores
from dopafed_common.tasks.table import MEASURES, AnyPrivateScores
from dopafed_common.tasks.task import Task
from dopafed_server.enrolment.cards import MissingCards, missing_cards
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.planning.earlier import continued
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.own_images import OwnImages
from dopafed_server.planning.proposal import propose, require_complete
from dopafed_server.student.settings import Outlook, outlook

SMALL_COST, LARGE_COST = 0.02, 0.06
NARROW, _WIDE = 0.05, 0.1
"""Half the length of accuracy's interval."""
_WEAK_EPSILON = 10
_MAX_PATIENTS = 10**9

Verdict = Literal["enough", "costly", "too few", "unknown"]


class Training(Document):
    """What noise is likely to do to training on a given number of patients."""

    patients: int
    signal_to_noise: float
    verdict: Verdict
    cost: float | None = None
    """The accuracy that noise is likely to cost, against the same study without noise."""
    cost_range: list[float] | None = None
    is_measured: bool = False
    """Whether the forecast was checked on studies of this kind."""


class Uncertainty(Document):
    """How well the evaluation will know one score."""

    margin: float
    """The margin that the noise alone gives."""
    with_sampling: float
    """Half the length of the interval, with the error of sampling too."""


class Evaluation(Document):
    """How well a given number of held-out patients can score a model."""

    patients: int
    scores: dict[str, Uncertainty | None]
    """Each score's uncertainty, or None for a score that the noise would drown."""


class Enough(Document):
    """How many patients are enough, over all hospitals and with the held-out ones included."""

    training: int | None
    evaluation: int | None


class Forecast(Document):
    """All that `study plan` finds."""

    format: Literal[1] = 1
    study: str
    privacy: Guarantee
    stages: list[Stage]
    cards: MissingCards
    bytes_sent: int
    bytes_received: int
    patients: int | None
    training: Training | None
    votes: Outlook | None
    evaluation: Evaluation | None
    enough_patients: Enough
    warnings: list[str]
    survey: Annotated[dict[str, float], Field(exclude_if=unset)] = Field(default={})
    """The margin of a count in each table."""


def planned_terms(plan: Plan, machine: Machine) -> Terms:
    """Return the study that the plan would become, with stand-ins for the hospitals' keys."""
    plan = continued(plan)
    images, stand_ins = OwnImages.of(plan), {name: secrets.token_hex(32) for name in require_complete(plan)[1]}
    model = model_spec(plan, len(images.pool), machine)
    return propose(plan, stand_ins, model, images.pool_hash, images.distillation(plan, model)).terms


def forecast(planned: Terms, patients: int | None, home: ServerHome | None = None) -> Forecast:
    """Return the forecast for this many patients. `home` is the server's, which may know the hospitals' cards."""
    cards = missing_cards(home, list(planned.hospitals), planned.privacy.colluders)
    noisier = [
        stage.model_copy(update={"noise_multiplier": stage.noise_multiplier * cards.noise_factor})
        for stage in planned.stages
    ]
    terms = planned.model_copy(update={"stages": noisier})
    share = _scored_share(terms)
    training = patients and patients - round(patients * share)
    received = terms.distillation.pool.size if terms.distillation else 0
    if terms.trains:
        received += len(weights_of(build(terms.model, terms.outputs))) * (terms.stage("training").rounds + 1)
    found = Forecast(
        study=terms.name,
        privacy=guarantee(planned),
        stages=planned.stages,
        cards=cards,
        bytes_sent=sum(8 * stage.dimension * stage.rounds for stage in terms.stages),
        bytes_received=received,
        patients=patients,
        training=_training(terms, training) if training and terms.trains else None,
        votes=outlook(terms, training) if terms.distillation else None,
        evaluation=_evaluation(terms, round(patients * share)) if patients and share else None,
        enough_patients=Enough(
            training=_rounded(_enough_to_train(terms), 1 - share) if terms.trains else None,
            evaluation=_rounded(_enough_to_score(terms), share) if share else None,
        ),
        warnings=[],
        survey=_survey(terms) if terms.surveys else {},
    )
    return found.model_copy(update={"warnings": _warnings(terms, found)})


def _scored_share(terms: Terms) -> float:
    if terms.validation:
        return 1
    return terms.evaluation.held_out if terms.evaluation else 0


def _verdict(is_enough: bool, is_usable: bool) -> Verdict:
    if is_enough:
        return "enough"
    return "costly" if is_usable else "too few"


def _survey(terms: Terms) -> dict[str, float]:
    stage = terms.stage("survey")
    margin = Z_95 * noise_of_mean(terms, stage, [len(terms.hospitals)] * stage.rounds)
    parts = zip(SURVEY.parts(terms.design).items(), SURVEY.scales(terms.design), strict=True)
    return {name: margin / scale for (name, size), scale in parts if size}


def noise_curve(terms: Terms) -> NoiseCost | None:
    """Return the measured cost of noise for the study's family, if there is one and the task has an accuracy."""
    return terms.model.family.noise_cost if "accuracy" in terms.model.task.metrics.measures else None


def _training(terms: Terms, patients: int) -> Training:
    family, ratio = terms.model.family, patients * signal_per_patient(terms)
    curve = noise_curve(terms)
    if curve:
        cost = curve.likely(ratio)
        is_by_accuracy = terms.model.task.metrics.main_measure(bool(terms.optimiser.balance)) == "accuracy"
        return Training(
            patients=patients,
            signal_to_noise=ratio,
            verdict=_verdict(cost <= SMALL_COST, cost <= LARGE_COST),
            cost=cost,
            cost_range=[max(end, 0.0) for end in curve.range(ratio)],
            is_measured=is_by_accuracy and not terms.start_from,
        )
    limits = family.hopeless_and_ample
    if limits is None:
        return Training(patients=patients, signal_to_noise=ratio, verdict="unknown")
    hopeless, ample = limits
    return Training(patients=patients, signal_to_noise=ratio, verdict=_verdict(ratio >= ample, ratio >= hopeless))


def _enough_to_train(terms: Terms) -> float | None:
    curve, limits = noise_curve(terms), terms.model.family.hopeless_and_ample
    if curve:
        return curve.ratio_for(SMALL_COST) / signal_per_patient(terms)
    return limits[1] / signal_per_patient(terms) if limits else None


def _typical_scores(terms: Terms, patients: int) -> AnyPrivateScores:
    stage, layout = terms.stage("evaluation"), terms.design.counts_layout
    noise = noise_of_mean(terms, stage, [len(terms.hospitals)] * stage.rounds) * len(terms.design.groups) ** 0.5
    return layout.scores(layout.typical(patients), noise, terms.classes, terms.ordered)


def _evaluation(terms: Terms, patients: int) -> Evaluation:
    scores = _typical_scores(terms, patients)
    estimates = {
        key: getattr(scores, key) for key in terms.model.task.metrics.measures if key in type(scores).model_fields
    }
    if isinstance(scores, PrivateScores):
        if terms.ordered:
            estimates["kappa"] = scores.kappa
        estimates["auc"] = estimates.pop("auc")  # In the order of a result's summary.
        estimates["recall"] = scores.recall[terms.classes[0]]
    return Evaluation(patients=patients, scores={name: _uncertainty(one) for name, one in estimates.items()})


def _uncertainty(estimate: Estimate | KappaEstimate | Figure | None) -> Uncertainty | None:
    if estimate is None or estimate.interval is None:
        return None
    return Uncertainty(margin=estimate.margin, with_sampling=(estimate.interval[1] - estimate.interval[0]) / 2)


def _half_width(terms: Terms, patients: int) -> float | None:
    """Return half the length of the first score's interval, relative to the score unless that is a share."""
    key, measure = _first_measure(terms.model.task)
    estimate = getattr(_typical_scores(terms, patients), key)
    found = _uncertainty(estimate)
    if found is None:
        return None
    return found.with_sampling / (1 if measure.is_share else estimate.value)


def _enough_to_score(terms: Terms) -> int:
    def is_enough(patients: int) -> bool:
        half_width = _half_width(terms, patients)
        return half_width is not None and half_width <= NARROW

    counts = [math.ceil(1.02**power) for power in range(math.ceil(math.log(_MAX_PATIENTS, 1.02)))]
    return counts[min(bisect.bisect(counts, False, key=is_enough), len(counts) - 1)]


def _first_measure(task: Task) -> tuple[str, Measure]:
    """Return the task's first headline score that the private evaluation has, with its key."""
    return next(item for item in task.metrics.measures.items() if item[0] in task.metrics.noisy.model_fields)


def _rounded(patients: float | None, share: float) -> int | None:
    """Return how many patients are needed for this share of them to be so many, rounded up to two digits."""
    if patients is None:
        return None
    unit = 10 ** max(math.floor(math.log10(patients / share)) - 1, 0)
    return unit * math.ceil(patients / share / unit)


def _warnings(terms: Terms, found: Forecast) -> list[str]:
    unit, warnings = terms.privacy.unit, []
    if found.training and found.training.verdict == "too few":
        warnings.append("expect noise to dominate. Find more patients or public images, or raise epsilon.")
    if found.votes and found.votes.warning:
        warnings.append(found.votes.warning)
    scoring = found.evaluation
    if scoring:
        half_width, name = _half_width(terms, scoring.patients), _first_measure(terms.model.task)[1].in_a_sentence
        if half_width is None or half_width > _WIDE:
            words = f"give {name} only to ± {half_width:.0%}" if half_width else "are too few to score"
            warnings.append(
                f"{scoring.patients:,} held-out {unit}s {words}. Raise evaluation.held_out, or set evaluation.share "
                "to 0 to train on them."
            )
    if found.patients and terms.privacy.delta * found.patients >= 1:
        warnings.append(f"δ should be well below one in {found.patients:,}.")
    if found.privacy.epsilon > _WEAK_EPSILON:
        warnings.append(f"an ε above {_WEAK_EPSILON} promises little.")
    if len(terms.hospitals) == terms.privacy.min_hospitals:
        warnings.append("every hospital is needed for every round, so the study waits whenever one is absent.")
    return warnings


def signal_per_patient(terms: Terms) -> float:
    """Return the most that one patient adds to the gradients of all rounds, over the length of their noise."""
    stage, hospitals = terms.stage("training"), len(terms.hospitals)
    noise = stage.noise_multiplier * math.sqrt(stage.dimension * hospitals / (hospitals - terms.privacy.colluders))
    return stage.sampling_rate * math.sqrt(stage.rounds) / noise


_MEASURES = MEASURES | {"kappa": Measure("Quadratic kappa", ".3f"), "recall": Measure("Recall of one class", ".1%")}
_VERDICTS = {
    "enough": "That is usually enough.",
    "costly": "Expect noise to cost some accuracy.",
    "too few": "That is too few for this budget.",
    "unknown": "No forecast is known for this network and task. Try it with `simulate` on public data first.",
}


def in_words(terms: Terms, found: Forecast) -> str:
    """Return the text that `study plan` prints."""
    unit, sent, received = terms.privacy.unit, found.bytes_sent / 1e6, found.bytes_received / 1e6
    task = terms.model.task
    lines = [f"Study {terms.name}", *describe(terms), ""]
    lines.append(f"Traffic: each hospital sends about {sent:,.2f} MB and receives about {received:,.2f} MB.")
    lines += found.cards.in_words()
    if found.patients is None:
        lines.append(f"To see whether there are enough {unit}s, give their number with --patients.")
    if found.survey:
        margins = ", ".join(f"± {margin:,.0f} for {name}" for name, margin in found.survey.items())
        lines.append(f"Survey: a count is good to {margins}.")
    if found.training:
        lines += _training_words(found.training, unit)
    if found.votes:
        lines += _votes_words(found.votes, unit, found.patients is not None)
    if found.evaluation:
        lines += _evaluation_words(found.evaluation, unit, task)
    lines += _enough_words(found.enough_patients, unit, noise_curve(terms) is not None, task)
    reason = task.conflicts.get("distillation")
    if terms.trains and reason:
        lines.append(f"No student: {reason.partition(': ')[2]}.")
    return "\n".join(lines + [f"Warning: {warning}" for warning in found.warnings])


def _training_words(training: Training, unit: str) -> list[str]:
    ratio = f"the signal is at most {training.signal_to_noise:.1f} times the noise"
    lines = [f"Feasibility: training on {training.patients:,} {unit}s, {ratio}. {_VERDICTS[training.verdict]}"]
    if training.cost is not None and training.cost_range:
        low, high = (100 * end for end in training.cost_range)
        lines.append(
            f"  Noise is likely to cost {100 * training.cost:.1f} points of accuracy, against the same study without "
            f"noise. Four studies in five lose from {low:.1f} to {high:.1f}."
        )
        if not training.is_measured:
            lines.append(
                "  That was measured for one label, with no balance and no earlier model, so take it as a hint."
            )
    return lines


def _evaluation_words(evaluation: Evaluation, unit: str, task: Task) -> list[str]:
    lines = [f"Evaluation: on {evaluation.patients:,} held-out {unit}s, if {task.words.typical}"]
    for name, one in evaluation.scores.items():
        style = _MEASURES[name].style
        words = f"too few {unit}s to tell"
        if one:
            words = f"± {one.margin:{style}} from noise, ± {one.with_sampling:{style}} with sampling"
        lines.append(f"  {_MEASURES[name].name:<20} {words}")
    return lines


def _enough_words(enough: Enough, unit: str, has_curve: bool, task: Task) -> list[str]:
    aim = f"for noise to cost at most {100 * SMALL_COST:g} points" if has_curve else "to train, as a rule of thumb"
    parts = []
    if enough.training:
        parts.append(f"{enough.training:,} {aim}")
    if enough.evaluation:
        parts.append(f"{enough.evaluation:,} to know {_first_measure(task)[1].in_a_sentence} to ± {NARROW:.0%}")
    return [f"Enough {unit}s, over all hospitals: about {', and '.join(parts)}."] if parts else []


def _votes_words(expected: Outlook, unit: str, has_patients: bool) -> list[str]:
    least, typical, most = (f"{min(share, 0.99):.0%}" for share in (expected.least, expected.typical, expected.most))
    teachers = f"{expected.teachers:,.0f} teachers have {unit}s"
    premise = f"about {teachers}, and" if has_patients else f"assuming that all {teachers},"
    return [
        f"Votes: {premise} each total gets noise of {expected.noise:,.1f} votes.",
        f"Expected share of correct labels: {typical}; from {least} if the teachers barely "
        f"agree, to {most} if they are unanimous.",
        "That counts the noise alone. Images on which most teachers are wrong come on top.",
    ]
