"""`study plan`: what a plan would cost and whether it is worth doing, before anything is proposed."""

import bisect
import math
import secrets
from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.inputs.machine import Machine
from dopafed_common.models.families import NoiseCost
from dopafed_common.models.networks import build, weights_of
from dopafed_common.privacy.stage import Stage
from dopafed_common.schema import Document, unset
from dopafed_common.stages.table import SURVEY
from dopafed_common.study.guarantee import Guarantee, guarantee
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.figures import MEASURES, AnyPrivateScores, Figure
from dopafed_common.tasks.private_scoring import NINETY_FIVE
from dopafed_common.tasks.scores import Estimate, KappaEstimate, PrivateScores
from dopafed_server.averaging import noise_of_mean
from dopafed_server.enrolment.cards import MissingCards, missing_cards
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.planning.earlier import continued
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.noise_cost import signal_per_patient
from dopafed_server.planning.own_images import OwnImages
from dopafed_server.planning.proposal import propose, require_complete
from dopafed_server.student.outlook import Outlook, outlook

SMALL_COST, LARGE_COST = 0.02, 0.06
NARROW, _WIDE = 0.05, 0.1
"""Half the length of accuracy's interval."""
_WEAK_EPSILON = 10
_MAX_PATIENTS = 10**9


class Training(Document):
    patients: int
    signal_to_noise: float
    verdict: Literal["enough", "costly", "too few", "unknown"]
    cost: float | None = None
    """The accuracy that noise is likely to cost, against the same study without noise."""
    cost_range: list[float] | None = None
    is_measured: bool = False
    """Whether the forecast was checked on studies of this kind."""


class Uncertainty(Document):
    margin: float
    """From the noise."""
    with_sampling: float
    """Half the length of the interval."""


class Evaluation(Document):
    patients: int
    scores: dict[str, Uncertainty | None]
    """None for a score that the noise would drown."""


class Enough(Document):
    """Patients over all hospitals, the held-out ones included."""

    training: int | None
    evaluation: int | None


class Forecast(Document):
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
    """The study that the plan would become, with stand-ins for the hospitals' keys."""
    plan = continued(plan)
    images, stand_ins = OwnImages.of(plan), {name: secrets.token_hex(32) for name in require_complete(plan)[1]}
    model = model_spec(plan, len(images.pool), machine)
    return propose(plan, stand_ins, model, images.pool_hash, images.distillation(plan, model)).terms


def forecast(planned: Terms, patients: int | None, home: ServerHome | None = None) -> Forecast:
    """`home` is the server's, which may know which cards the hospitals hold."""
    cards = missing_cards(home, list(planned.hospitals), planned.privacy.colluders)
    noisier = [
        stage.model_copy(update={"noise_multiplier": stage.noise_multiplier * cards.noise_factor})
        for stage in planned.stages
    ]
    terms = planned.model_copy(update={"stages": noisier})
    share = 1 if terms.validation else terms.evaluation.held_out if terms.evaluation else 0
    training = patients and patients - round(patients * share)
    received = terms.distillation.pool.size if terms.distillation else 0
    if terms.trains:
        received += len(weights_of(build(terms.model, len(terms.classes)))) * (terms.stage("training").rounds + 1)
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


def _survey(terms: Terms) -> dict[str, float]:
    stage = terms.stage("survey")
    margin = NINETY_FIVE * noise_of_mean(terms, stage, [len(terms.hospitals)] * stage.rounds)
    parts = zip(SURVEY.parts(terms.design).items(), SURVEY.scales(terms.design), strict=True)
    return {name: margin / scale for (name, size), scale in parts if size}


def noise_curve(terms: Terms) -> NoiseCost | None:
    return terms.model.family.noise_cost if "accuracy" in terms.model.task.measures else None


def _training(terms: Terms, patients: int) -> Training:
    family, ratio = terms.model.family, patients * signal_per_patient(terms)
    curve = noise_curve(terms)
    if curve:
        cost = curve.likely(ratio)
        return Training(
            patients=patients,
            signal_to_noise=ratio,
            verdict="enough" if cost <= SMALL_COST else "costly" if cost <= LARGE_COST else "too few",
            cost=cost,
            cost_range=[max(end, 0.0) for end in curve.range(ratio)],
            is_measured=terms.model.task.main_measure(terms.optimiser.balance) == "accuracy" and not terms.start_from,
        )
    limits = family.hopeless_and_ample
    if limits is None:
        return Training(patients=patients, signal_to_noise=ratio, verdict="unknown")
    verdict = "enough" if ratio >= limits[1] else "costly" if ratio >= limits[0] else "too few"
    return Training.model_validate({"patients": patients, "signal_to_noise": ratio, "verdict": verdict})


def _enough_to_train(terms: Terms) -> float | None:
    curve, limits = noise_curve(terms), terms.model.family.hopeless_and_ample
    ratio = curve.ratio_for(SMALL_COST) if curve else limits[1] if limits else None
    return ratio and ratio / signal_per_patient(terms)


def _typical_scores(terms: Terms, patients: int) -> AnyPrivateScores:
    stage, tally = terms.stage("evaluation"), terms.design.tally
    noise = noise_of_mean(terms, stage, [len(terms.hospitals)] * stage.rounds) * len(terms.design.groups) ** 0.5
    return tally.scores(tally.typical(patients), noise, terms.classes, terms.ordered)


def _evaluation(terms: Terms, patients: int) -> Evaluation:
    scores = _typical_scores(terms, patients)
    estimates = {key: getattr(scores, key) for key in terms.model.task.measures if key in type(scores).model_fields}
    if isinstance(scores, PrivateScores):
        estimates |= {"kappa": scores.kappa} if terms.ordered else {}
        estimates["auc"] = estimates.pop("auc")  # In the order of a result's summary.
        estimates["recall"] = scores.recall[terms.classes[0]]
    return Evaluation(patients=patients, scores={name: _uncertainty(one) for name, one in estimates.items()})


def _uncertainty(estimate: Estimate | KappaEstimate | Figure | None) -> Uncertainty | None:
    if estimate is None or estimate.interval is None:
        return None
    return Uncertainty(margin=estimate.margin, with_sampling=(estimate.interval[1] - estimate.interval[0]) / 2)


def _reach(terms: Terms, patients: int) -> float | None:
    """Half the length of the first score's interval. Unless that score is a share, it is as a share of the score."""
    key = terms.model.task.measures[0]
    found = _uncertainty(estimate := getattr(_typical_scores(terms, patients), key))
    if found is None:
        return None
    return found.with_sampling / (1 if MEASURES[key].is_share else estimate.value)


def _enough_to_score(terms: Terms) -> int:
    def is_enough(patients: int) -> bool:
        reach = _reach(terms, patients)
        return reach is not None and reach <= NARROW

    counts = [math.ceil(1.02**power) for power in range(math.ceil(math.log(_MAX_PATIENTS, 1.02)))]
    return counts[min(bisect.bisect(counts, False, key=is_enough), len(counts) - 1)]


def _rounded(patients: float | None, share: float) -> int | None:
    """How many are needed for this share of them to be so many, rounded up to two digits."""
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
        reach, name = _reach(terms, scoring.patients), MEASURES[terms.model.task.measures[0]].in_a_sentence
        if reach is None or reach > _WIDE:
            words = f"give {name} only to ± {reach:.0%}" if reach else "are too few to score"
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
