"""A forecast in words."""

from dopafed_common.study.describe import describe
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.figures import MEASURES, Measure
from dopafed_common.tasks.task import Task
from dopafed_server.planning.forecast import NARROW, SMALL_COST, Enough, Evaluation, Forecast, Training, noise_curve
from dopafed_server.student.outlook import Outlook

_MEASURES = MEASURES | {"kappa": Measure("Quadratic kappa", ".3f"), "recall": Measure("Recall of one class", ".1%")}
_VERDICTS = {
    "enough": "That is usually enough.",
    "costly": "Expect noise to cost some accuracy.",
    "too few": "That is too few for this budget.",
    "unknown": "No forecast is known for this network and task. Try it with `simulate` on public data first.",
}


def in_words(terms: Terms, found: Forecast) -> str:
    unit, sent, received = terms.privacy.unit, found.bytes_sent / 1e6, found.bytes_received / 1e6
    task = terms.model.task
    lines = [f"Study {terms.name}", *describe(terms), ""]
    lines.append(f"Traffic: each hospital sends about {sent:,.2f} MB and receives about {received:,.2f} MB.")
    lines += found.cards.in_words()
    if found.patients is None:
        lines.append(f"To see whether there are enough {unit}s, give their number with --patients.")
    if found.survey:
        lines.append(
            f"Survey: a count is good to {', '.join(f'± {one:,.0f} for {name}' for name, one in found.survey.items())}."
        )
    if found.training:
        lines += _training(found.training, unit)
    if found.votes:
        lines += _votes(found.votes, unit, found.patients is not None)
    if found.evaluation:
        lines += _evaluation(found.evaluation, unit, task)
    lines += _enough(found.enough_patients, unit, noise_curve(terms) is not None, task)
    if terms.trains and (reason := task.conflicts.get("distillation")):
        lines.append(f"No student: {reason.partition(': ')[2]}.")
    return "\n".join(lines + [f"Warning: {warning}" for warning in found.warnings])


def _training(training: Training, unit: str) -> list[str]:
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


def _evaluation(evaluation: Evaluation, unit: str, task: Task) -> list[str]:
    lines = [f"Evaluation: on {evaluation.patients:,} held-out {unit}s, if {task.words.typical}"]
    for name, one in evaluation.scores.items():
        style = _MEASURES[name].style
        words = one and f"± {one.margin:{style}} from noise, ± {one.with_sampling:{style}} with sampling"
        lines.append(f"  {_MEASURES[name].name:<20} {words or f'too few {unit}s to tell'}")
    return lines


def _enough(enough: Enough, unit: str, has_curve: bool, task: Task) -> list[str]:
    aim = f"for noise to cost at most {100 * SMALL_COST:g} points" if has_curve else "to train, as a rule of thumb"
    parts = [
        *([f"{enough.training:,} {aim}"] if enough.training else []),
        *(
            [f"{enough.evaluation:,} to know {MEASURES[task.measures[0]].in_a_sentence} to ± {NARROW:.0%}"]
            if enough.evaluation
            else []
        ),
    ]
    return [f"Enough {unit}s, over all hospitals: about {', and '.join(parts)}."] if parts else []


def _votes(expected: Outlook, unit: str, has_patients: bool) -> list[str]:
    least, typical, most = (f"{min(share, 0.99):.0%}" for share in (expected.least, expected.typical, expected.most))
    return [
        f"Votes: {'about' if has_patients else 'assuming that all'} {expected.teachers:,.0f} teachers have {unit}s, "
        f"{'and ' if has_patients else ''}each total gets noise of {expected.noise:,.1f} votes.",
        f"Expected share of correct labels: {typical}; from {least} if the teachers barely "
        f"agree, to {most} if they are unanimous.",
        "That counts the noise alone. Images on which most teachers are wrong come on top.",
    ]
