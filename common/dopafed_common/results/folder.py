"""The run folder, which is the same at the server and at every hospital."""

from collections.abc import Mapping
from pathlib import Path

from dopafed_common.results.result import Result, Scores
from dopafed_common.storage import write_whole
from dopafed_common.study.frozen import Study
from dopafed_common.study.guarantee import in_words

STUDY = "study.json"
MODEL = "model.safetensors"
STUDENT = "student.safetensors"
VOTES = "votes.safetensors"
SUMMARY = "summary.txt"
RESULT = "result.json"


def write_run(folder: Path, study: Study, products: Mapping[str, bytes], result: Result) -> None:
    """`products` are those of MODEL, STUDENT and VOTES that the run has."""
    write_whole(folder / STUDY, study.document)
    for name, content in products.items():
        write_whole(folder / name, content)
    write_whole(folder / SUMMARY, summary(result).encode() + b"\n")
    write_whole(folder / RESULT, result.encoded())  # Last, so that a folder with a result is complete.


def read_products(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in (MODEL, STUDENT, VOTES) if (folder / name).exists()}


def read_result(folder: Path) -> Result:
    return Result.checked((folder / RESULT).read_bytes(), str(folder / RESULT))


def closing_words(folder: Path) -> str:
    kept = ", the ".join(Path(name).stem for name in (MODEL, STUDENT) if (folder / name).exists())
    return f"{summary(read_result(folder))}\n\nThe {kept} and {RESULT} are in {folder}"


def summary(result: Result) -> str:
    lines = [
        f"Study {result.study}: {result.model} at {result.hospitals} hospitals, "
        f"{result.rounds.done} rounds done and {result.rounds.lost} lost",
        "",
    ]
    if any(span.stage == "training" and not span.lost for span in result.history):
        lines += [*_scores(result.test), ""]
    if student := result.student.network:
        lines += [f"Student: {student}, distilled on {result.student.images} public images"]
        lines += [*_scores(result.student.test), ""]
    return "\n".join(lines + in_words(result.privacy))


def _scores(scores: Scores | None) -> list[str]:
    if scores is None:
        return ["Not scored: the server has no test images."]

    def percent(value: float | None) -> str:
        return "not in the test set" if value is None else f"{value:.1%}"

    rows = {
        "Accuracy": percent(scores.accuracy),
        "Balanced accuracy": percent(scores.balanced_accuracy),
        "AUC": "needs two classes" if scores.auc is None else f"{scores.auc:.3f}",
        **{f"Recall, {name}": percent(value) for name, value in scores.recall.items()},
    }
    width = max(map(len, rows))
    return [
        f"Scores on {scores.images:,} test images ({scores.source}; the guarantee does not cover them)",
        *(f"  {name:<{width}}  {value}" for name, value in rows.items()),
    ]
