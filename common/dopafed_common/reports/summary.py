"""A result as text, in two lengths.

`short_summary` is what a command ends on, whatever the task and wherever the study ran. It has the headline scores, one
ε, whether joining paid, and every warning that bears on those. `summary` is summary.txt, which has all the scores and
all the observers. The report has everything that either says.
"""

from pathlib import Path

from dopafed_common.reports import narrative
from dopafed_common.reports.adaptation import MODELS, OwnModels
from dopafed_common.reports.curves import shown_curves
from dopafed_common.reports.result import OwnReleases, Result
from dopafed_common.reports.scores import Panel, aligned, as_table, in_words, panels
from dopafed_common.study import guarantee
from dopafed_common.tasks.table import MEASURES


def scored_models(result: Result) -> dict[str, list[Panel]]:
    """Return the panels of "model" and of "student", as far as the study has those. An unscored one has none."""
    unit, student = result.privacy.unit, result.student
    whom = "at the hospitals" if result.validation else "held out at the hospitals"
    scored = {}
    if result.has_model:
        scored["model"] = panels(result.test, result.evaluation, unit, whom)
    if student.network:
        scored["student"] = panels(student.test, student.evaluation, unit, whom)
    return scored


def short_summary(result: Result, own_models: OwnModels | None, report: Path) -> str:
    """Return the lines that a command ends on. `own_models` are a simulation's, and `report` is the report's path."""
    scores, warnings = _headline(result)
    parts = [
        [_title(result), *_absent_hospitals(result), *narrative.notices(result)],
        scores or _cohort(result),  # The counts are the headline of a study that has no model.
        [f"Warning: {words}" for words in warnings],
        _joining(result, own_models),
        _stated_epsilon(result),
        [f"The report is {report}"],
    ]
    return _joined(parts)


def summary(result: Result, own: OwnReleases | None = None) -> str:
    """Return the text of summary.txt. At a hospital, `own` is what its ledger records of the study."""
    parts = [[_title(result), *_participation(result, own), *narrative.notices(result)], _cohort(result)]
    for model, own_panels in scored_models(result).items():
        lines = []
        for panel in own_panels:
            source = f" ({panel.source}; the guarantee does not cover them)" if panel.source else ""
            lines += panel.as_lines(f"Scores on {panel.scored_on}{source}")
        lines = lines or [narrative.NOT_SCORED]
        if model == "student":
            lines.insert(0, f"Student: {result.student.network}, distilled on {result.student.images} public images")
        parts.append(lines)
    if result.weights:
        parts.append(as_table(result.weight_rows()))
    return _joined([*parts, guarantee.in_words(result.privacy)])


def _joined(parts: list[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _title(result: Result) -> str:
    hospitals = "simulated hospitals" if result.is_simulated else "hospitals"
    return (
        f"Study {result.study}: {result.model} at {result.hospitals} {hospitals}, "
        f"{result.rounds.done} rounds done and {result.rounds.lost} lost"
    )


def _cohort(result: Result) -> list[str]:
    if not result.survey:
        return []
    lines = [*as_table(result.survey.rows(result.privacy.unit)), "Each ± is the reach of the noise, at 95%."]
    for curves in shown_curves(result.survey):
        lines += ["", *curves.as_lines()]
    return lines


def _headline(result: Result) -> tuple[list[str], list[str]]:
    """Return the lines of scores, and the warnings. The first panel shows its headline, and each other has one line."""
    lines: list[str] = []
    warnings: list[str] = []
    for model, own_panels in scored_models(result).items():
        name = "Model" if model == "model" else f"Student {result.student.network}"
        if not own_panels:
            lines.append(f"{name}. {narrative.NOT_SCORED}")
        for panel in own_panels:
            title = f"{name}, on {panel.scored_on}"
            if panel.source:
                title += f" ({panel.source})"
            if not panel.headline:
                lines.append(f"{title}: too few to tell any score from the noise")
            elif lines:
                # Unlike accuracy, AUC means the same whatever the mix of classes.
                measure = "AUC" if "AUC" in panel.headline else next(iter(panel.headline))
                lines.append(f"{title}: {measure} {panel.headline[measure]}")
            else:
                lines += [title, *aligned(panel.headline)]
        if own_panels and own_panels[0].warnings:
            warnings.append(f"do not rely on the {model}'s headline alone. {' '.join(own_panels[0].warnings)}")
    return lines, warnings


def _joining(result: Result, own: OwnModels | None) -> list[str]:
    """Say whether the hospitals did better with the study than alone, or why that is not known."""
    if result.validation or not scored_models(result):
        return []
    if not own and result.is_simulated:
        return ["Whether joining paid was not measured. That needs --adapt, test images and enough patients."]
    if not own:
        return ["Each hospital can see whether joining paid, with `dopafed adapt`."]
    measure = MEASURES[own.measure]
    winners = sum(measure.sign * (scores.adapted - scores.alone) > 0 for scores in own.hospitals.values())
    lines = [
        f"Joining paid at {winners} of {len(own.hospitals)} hospitals, where adapting beat a head trained alone.",
        f"  {measure.name} on average: {_means(own)}. This is not private.",
    ]
    if own.away:
        lines.append(f"  On the other sites' patients: {_means(own.at_other_sites())}.")
    return lines


def _means(own: OwnModels) -> str:
    return ", ".join(f"{in_words(own.measure, own.mean_of(model))} {model}" for model in MODELS)


def _stated_epsilon(result: Result) -> list[str]:
    """Return the study's own ε with every condition on it, and without the figures for other observers."""
    title, stated, *rest = guarantee.in_words(result.privacy)
    conditions = [line for line in rest if not line.lstrip().startswith("ε =")]
    not_covered = "  Not covered: the server's test and public images, more colluders, and the report's other limits."
    return [title, stated, *conditions, not_covered]


def _participation(result: Result, own: OwnReleases | None) -> list[str]:
    """Name the hospitals that may have missed a round. A hospital's own line is always there."""
    spent = result.rounds.done + result.rounds.lost
    names = {name for span in result.history for name in span.hospitals}
    if own:
        names.add(own.hospital)
    rows = [narrative.participation(result, name, own) for name in sorted(names)]
    lines = []
    for row in rows:
        released = f"{row.hospital} released a sum in {row.count_words()} of these rounds"
        if row.is_from_ledger:
            lines.append(f"{released}, by its own ledger.")
        elif row.count()[0] != spent:
            lines.append(f"{released}.")
    if any(row.unanswered or row.unrecorded for row in rows):
        lines.append("Where the server has no answer on record, only the hospital's ledger says whether one was sent.")
    if result.hospitals > len(names):
        lines.append(f"{result.hospitals - len(names)} of the hospitals took part in no round.")
    return lines


def _absent_hospitals(result: Result) -> list[str]:
    absent = result.hospitals - len(result.contributors())
    return [f"{absent} of the hospitals took part in no completed round."] if absent else []
