"""A result in words."""

from dopafed_common.results.result import HELD_OUT, Estimate, PrivateScores, Result, Scores
from dopafed_common.study.guarantee import in_words


def summary(result: Result) -> str:
    rounds, student = result.rounds, result.student
    lines = [
        f"Study {result.study}: {result.model} at {result.hospitals} hospitals, "
        f"{rounds.done} rounds done and {rounds.lost} lost",
        *([f"It was finished early, with {rounds.unused} rounds unused."] if rounds.unused else []),
        "",
    ]
    if any(span.stage == "training" and not span.lost for span in result.history):
        lines += [*_all_scores(result, result.test, result.evaluation), ""]
    if student.network:
        lines += [f"Student: {student.network}, distilled on {student.images} public images"]
        lines += [*_all_scores(result, student.test, student.evaluation), ""]
    return "\n".join(lines + in_words(result.privacy))


def _all_scores(result: Result, test: Scores | None, evaluation: PrivateScores | None) -> list[str]:
    lines = _scores(test) if test and test.source != HELD_OUT else []
    if evaluation:
        lines += _private_scores(evaluation, result.privacy.unit)
    return lines or ["Not scored: the server has no test images, and there was no evaluation at the hospitals."]


def _scores(scores: Scores) -> list[str]:
    def percent(value: float | None) -> str:
        return "not in the test set" if value is None else f"{value:.1%}"

    def area(value: float | None) -> str:
        return "needs images with and without" if value is None else f"{value:.3f}"

    rows = {
        "Accuracy": percent(scores.accuracy),
        "Balanced accuracy": percent(scores.balanced_accuracy),
        "AUC": area(scores.auc),
        **{f"AUC, {name}": area(value) for name, value in (scores.auc_by_finding or {}).items()},
        **{f"Recall, {name}": percent(value) for name, value in scores.recall.items()},
    }
    return _table(f"Scores on {scores.images:,} test images ({scores.source}; the guarantee does not cover them)", rows)


def _private_scores(scores: PrivateScores, unit: str) -> list[str]:
    def shown(estimate: Estimate | None, style: str = ".1%") -> str:
        return f"{estimate.value:{style}} ± {estimate.margin:{style}}" if estimate else f"too few {unit}s to tell"

    rows = {
        "Accuracy": shown(scores.accuracy),
        "Balanced accuracy": shown(scores.balanced_accuracy),
        "AUC": shown(scores.auc, ".3f"),
        **{f"AUC, {name}": shown(area, ".3f") for name, area in (scores.auc_by_finding or {}).items()},
        **{f"Recall, {name}": shown(recall) for name, recall in scores.recall.items()},
    }
    count = max(round(scores.patients), 0)
    return _table(f"Scores on about {count:,} {unit}s held out at the hospitals (± is the noise, at 95%)", rows)


def _table(title: str, rows: dict[str, str]) -> list[str]:
    width = max(map(len, rows))
    return [title, *(f"  {name:<{width}}  {value}" for name, value in rows.items())]
