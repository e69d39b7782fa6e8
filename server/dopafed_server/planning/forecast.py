"""`study plan`: what a plan would cost and whether it can work, before anything is proposed."""

import math
import secrets

import numpy as np

from dopafed_common.inputs.machine import Machine
from dopafed_common.models.networks import build, weights_of
from dopafed_common.study.describe import describe
from dopafed_common.study.guarantee import guarantee
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Terms
from dopafed_server.averaging import noise_of_mean
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.own_images import OwnImages
from dopafed_server.planning.proposal import propose, require_complete
from dopafed_server.student.outlook import outlook

_WEAK_EPSILON = 10
_WIDEST_MARGIN = 0.1


def forecast(plan: Plan, patients: int | None, machine: Machine) -> str:
    _, hospitals = require_complete(plan)
    images = OwnImages.of(plan)
    stand_ins = {name: secrets.token_hex(32) for name in hospitals}
    model = model_spec(plan, len(images.pool), machine)
    terms = propose(plan, stand_ins, model, images.pool_hash, images.distillation(plan, model)).terms
    lines = [f"Study {terms.name}", *describe(terms), "", _traffic(terms)]
    if patients is None:
        lines.append(f"To see whether there are enough {terms.privacy.unit}s, give their number with --patients.")
    held_out = round(patients * terms.evaluation.held_out) if patients and terms.evaluation else 0
    if patients and terms.trains:
        lines += _feasibility(terms, patients - held_out)
    if terms.distillation:
        lines += _votes(terms, patients and patients - held_out)
    if held_out:
        lines.append(_evaluation(terms, held_out))
    if patients and terms.privacy.delta * patients >= 1:
        lines.append(f"Warning: δ should be well below one in {patients:,}.")
    if guarantee(terms).epsilon > _WEAK_EPSILON:
        lines.append(f"Warning: an ε above {_WEAK_EPSILON} promises little.")
    if len(hospitals) == terms.privacy.min_hospitals:
        lines.append("Warning: every hospital is needed for every round, so the study waits whenever one is absent.")
    return "\n".join(lines)


def _traffic(terms: Terms) -> str:
    sent = sum(8 * stage.dimension * stage.rounds for stage in terms.stages)
    received = terms.distillation.pool.size if terms.distillation else 0
    if terms.trains:
        received += len(weights_of(build(terms.model, len(terms.classes)))) * (terms.stage("training").rounds + 1)
    return f"Traffic: each hospital sends about {sent / 1e6:,.2f} MB and receives about {received / 1e6:,.2f} MB."


def _feasibility(terms: Terms, patients: int) -> list[str]:
    stage, privacy, hospitals = terms.stage("training"), terms.privacy, len(terms.hospitals)
    noise = stage.noise_multiplier * math.sqrt(stage.dimension * hospitals / (hospitals - privacy.colluders))
    ratio = patients * stage.sampling_rate * math.sqrt(stage.rounds) / noise
    if (limits := terms.model.family.hopeless_and_ample) is None:
        verdict = "No rule of thumb is known for so large a network. Try it with `simulate` on public data first."
    elif ratio < limits[0]:
        verdict = "Warning: expect noise to dominate. Find more patients or public images, or raise epsilon."
    else:
        verdict = "Expect noise to cost some accuracy." if ratio < limits[1] else "That is usually enough."
    return [
        f"Feasibility: training on {patients:,} {privacy.unit}s, the signal is at most {ratio:.1f} times the noise.",
        verdict,
    ]


def _evaluation(terms: Terms, patients: int) -> str:
    """The margins for even classes, four in five of them answered rightly."""
    tally, classes, unit = terms.design.tally, terms.classes, terms.privacy.unit
    noise = noise_of_mean(terms, terms.stage("evaluation"), [len(terms.hospitals)] * terms.stage("evaluation").rounds)
    answers = tally.confusion_shape[-1]
    right = np.broadcast_to(np.eye(answers), tally.confusion_shape)
    confusion = (0.8 * right + 0.2 * (1 - right) / (answers - 1)) * patients / answers
    total = np.pad(confusion.ravel() * tally.scales[0], (0, tally.size - confusion.size))
    accuracy = tally.scores(total, noise, classes).accuracy
    if accuracy and accuracy.margin <= _WIDEST_MARGIN:
        return f"Evaluation: on {patients:,} held-out {unit}s, the noise moves accuracy by ± {accuracy.margin:.1%}."
    found = f"give accuracy only to ± {accuracy.margin:.0%}" if accuracy else "are too few to score"
    return f"Warning: {patients:,} held-out {unit}s {found}. Raise evaluation.share, or set it to 0 to train on them."


def _votes(terms: Terms, patients: int | None) -> list[str]:
    expected, unit = outlook(terms, patients), terms.privacy.unit
    least, typical, most = (f"{min(share, 0.99):.0%}" for share in (expected.least, expected.typical, expected.most))
    return [
        f"Votes: {'about' if patients else 'assuming that all'} {expected.teachers:,.0f} teachers have {unit}s, "
        f"{'and ' if patients else ''}each total gets noise of {expected.noise:,.1f} votes.",
        f"Expected share of correct labels: {typical}; from {least} if the teachers barely "
        f"agree, to {most} if they are unanimous.",
        "That counts the noise alone. Images on which most teachers are wrong come on top.",
        *([f"Warning: {expected.warning}"] if expected.warning else []),
    ]
