"""A result in words."""

from dopafed_common.reports import figures, narrative
from dopafed_common.reports.participation import participation
from dopafed_common.reports.releases import OwnReleases
from dopafed_common.reports.result import Result
from dopafed_common.reports.tables import ABOUT_GAPS, as_table, tables_of
from dopafed_common.study.guarantee import in_words
from dopafed_common.tasks.figures import AnyPrivateScores, AnyScores, Figures, PrivateFigures
from dopafed_common.tasks.scores import HELD_OUT, Estimate, KappaEstimate, PrivateScores, Scores
from dopafed_common.tasks.subgroups import figures_of


def summary(result: Result, own: OwnReleases | None = None) -> str:
    rounds, student = result.rounds, result.student
    lines = [
        f"Study {result.study}: {result.model} at {result.hospitals} hospitals, "
        f"{rounds.done} rounds done and {rounds.lost} lost",
        *_participation(result, own),
        *narrative.notices(result),
        "",
    ]
    if result.survey:
        lines += [*as_table(result.survey.rows(result.privacy.unit)), "Each ± is the reach of the noise, at 95%.", ""]
    if result.has_model:
        lines += [*_all_scores(result, result.test, result.evaluation), ""]
    if student.network:
        lines += [f"Student: {student.network}, distilled on {student.images} public images"]
        lines += [*_all_scores(result, student.test, student.evaluation), ""]
    return "\n".join(lines + in_words(result.privacy))


def _participation(result: Result, own: OwnReleases | None) -> list[str]:
    """Names the hospitals that may have missed a round. A hospital's own line is always there."""
    spent = result.rounds.done + result.rounds.lost
    names = {name for span in result.history for name in span.hospitals} | ({own.hospital} if own else set())
    rows = [participation(result, name, own) for name in sorted(names)]
    lines = [
        f"{row.hospital} released a sum in {row.count_words()} of these rounds"
        + (", by its own ledger." if row.is_from_ledger else ".")
        for row in rows
        if row.is_from_ledger or row.count()[0] != spent
    ]
    if any(row.unanswered or row.unrecorded for row in rows):
        lines.append("Where the server has no answer on record, only the hospital's ledger says whether one was sent.")
    never = max(result.hospitals - len(names), 0)
    if never:
        lines.append(f"{never} of the hospitals took part in no round.")
    return lines


def _all_scores(result: Result, test: AnyScores | None, evaluation: AnyPrivateScores | None) -> list[str]:
    lines = _scores(test) if test and test.source != HELD_OUT else []
    if evaluation:
        lines += _private_scores(evaluation, result.privacy.unit, narrative.whom_it_scored(result))
        lines += _tables(evaluation, result.privacy.unit)
    return lines or [narrative.NOT_SCORED]


def _scores(scores: AnyScores) -> list[str]:
    return in_lines(
        f"Scores on {scores.images:,} test {scores.per}s ({scores.source}; the guarantee does not cover them)", scores
    )


def in_lines(title: str, scores: AnyScores) -> list[str]:
    if isinstance(scores, Figures):
        return _figures(title, scores) + _tables(scores)
    recalls = {f"Recall, {name}": recall_words(scores, name) for name in scores.recall}
    areas = {f"AUC, {name}": _of_both_sides(value) for name, value in (scores.auc_by_finding or {}).items()}
    remarks = [f"  {words}" for words in [words_on_means(scores)] if words]
    return _table(title, headline(scores) | areas | recalls) + remarks + _tables(scores)


def words_on_means(scores: Scores) -> str:
    if not scores.unscored or scores.balanced_accuracy is None:
        return ""
    return f"Balanced accuracy and AUC leave out {', '.join(scores.unscored)}, for lack of examples with or without it."


def _tables(scores: AnyScores | AnyPrivateScores, unit: str = "") -> list[str]:
    """Operating points are many, so they are left to the report unless the labels are yes and no."""
    tables = tables_of(scores, unit)
    shown = [caption for caption in tables if caption.startswith("By ") or len(scores.clinical) <= 2]
    lines = []
    for caption in shown:
        lines += ["", f"  {caption}", *(f"  {row}" for row in as_table(tables[caption]))]
        lines += [f"  {ABOUT_GAPS}"] * caption.startswith("By ")
    return lines


def recall_words(scores: Scores, name: str) -> str:
    interval = (scores.recall_interval or {}).get(name)
    return _percent(scores.recall[name]) + (f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else "")


def headline(scores: Scores) -> dict[str, str]:
    known = {key: figures.in_words(key, one) for key, one in figures_of(scores).items()}
    return {
        "Accuracy": known.get("accuracy") or _percent(scores.accuracy),
        "Balanced accuracy": known.get("balanced_accuracy") or _of_both_sides(scores.balanced_accuracy, ".1%"),
        **({} if scores.kappa is None else {"Quadratic kappa": f"{scores.kappa:.3f}"}),
        "AUC": known.get("auc") or _of_both_sides(scores.auc),
    }


def private_headline(scores: PrivateScores, unit: str) -> dict[str, str]:
    return {
        "Accuracy": estimated(scores.accuracy, unit),
        "Balanced accuracy": estimated(scores.balanced_accuracy, unit),
        **({"Quadratic kappa": estimated(scores.kappa, unit, ".3f")} if scores.kappa else {}),
        "AUC": estimated(scores.auc, unit, ".3f"),
    }


def estimated(estimate: Estimate | KappaEstimate | None, unit: str, style: str = ".1%") -> str:
    if estimate is None:
        return f"too few {unit}s to tell"
    low, high = ends_of(estimate)
    return f"{estimate.value:{style}} ({low:{style}} to {high:{style}})"


def ends_of(estimate: Estimate | KappaEstimate) -> list[float]:
    """A result of format 1 has only the margin from noise."""
    least = -1 if isinstance(estimate, KappaEstimate) else 0
    return estimate.interval or [max(estimate.value - estimate.margin, least), min(estimate.value + estimate.margin, 1)]


def words_on_intervals(scores: PrivateScores) -> str:
    estimates = [scores.accuracy, scores.balanced_accuracy, scores.auc, scores.kappa, *scores.recall.values()]
    if any(one and not one.interval for one in estimates):  # Result format 1.
        return "The intervals are at 95%. They allow for the noise, and not for the chance of who was scored."
    noise = (
        f" The noise alone moves accuracy by up to {100 * scores.accuracy.margin:.1f} points."
        if scores.accuracy
        else ""
    )
    return f"The intervals are at 95%, and allow for the noise and for the chance of who was scored.{noise}"


def _percent(value: float | None) -> str:
    return "not in the test set" if value is None else f"{value:.1%}"


def _of_both_sides(value: float | None, style: str = ".3f") -> str:
    return "needs images with and without" if value is None else f"{value:{style}}"


def _private_scores(scores: AnyPrivateScores, unit: str, whom: str) -> list[str]:
    title = f"Scores on about {max(round(scores.patients), 0):,} {unit}s {whom}"
    if isinstance(scores, PrivateFigures):
        return _figures(title, scores)
    areas = {f"AUC, {name}": estimated(area, unit, ".3f") for name, area in (scores.auc_by_finding or {}).items()}
    recalls = {f"Recall, {name}": estimated(recall, unit) for name, recall in scores.recall.items()}
    return [*_table(title, private_headline(scores, unit) | areas | recalls), f"  {words_on_intervals(scores)}"]


def _figures(title: str, scores: Figures | PrivateFigures) -> list[str]:
    return [*_table(title, figures.headline(scores) | figures.details(scores)), f"  {figures.remarks(scores)}"]


def _table(title: str, rows: dict[str, str]) -> list[str]:
    width = max(map(len, rows), default=0)
    return [title, *(f"  {name:<{width}}  {value}" for name, value in rows.items())]
