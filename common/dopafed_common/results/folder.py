"""The run folder, which is the same at the server and at every hospital."""

from collections.abc import Mapping
from pathlib import Path

from dopafed_common.errors import UserError
from dopafed_common.pages.report import report
from dopafed_common.results.looks import Looks
from dopafed_common.results.result import Result
from dopafed_common.results.summary import summary
from dopafed_common.storage import write_whole
from dopafed_common.study.frozen import Study

STUDY = "study.json"
MODEL = "model.safetensors"
STUDENT = "student.safetensors"
VOTES = "votes.safetensors"
LOOKS = "attention.json"
REPORT = "report.html"
SUMMARY = "summary.txt"
RESULT = "result.json"


def write_run(
    folder: Path, study: Study, products: Mapping[str, bytes], result: Result, looks: Looks | None = None
) -> None:
    """`products` are those of MODEL, STUDENT and VOTES that the run has."""
    write_whole(folder / STUDY, study.document)
    for name, content in products.items():
        write_whole(folder / name, content)
    if looks:
        write_whole(folder / LOOKS, looks.encoded())
    write_whole(folder / REPORT, report(study, result, looks).encode())
    write_whole(folder / SUMMARY, summary(result).encode() + b"\n")
    write_whole(folder / RESULT, result.encoded())  # Last, so that a folder with a result is complete.


def read_products(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in (MODEL, STUDENT, VOTES) if (folder / name).exists()}


def read_looks(folder: Path) -> Looks | None:
    return Looks.checked((folder / LOOKS).read_bytes(), str(folder / LOOKS)) if (folder / LOOKS).exists() else None


def read_study(folder: Path) -> Study:
    return Study.read((folder / STUDY).read_bytes(), str(folder / STUDY))


def read_result(folder: Path) -> Result:
    if not (folder / RESULT).is_file():
        raise UserError(f"{folder} has no {RESULT}. Give the folder of a finished run.")
    return Result.checked((folder / RESULT).read_bytes(), str(folder / RESULT))


def closing_words(folder: Path) -> str:
    kept = ", the ".join(Path(name).stem for name in (MODEL, STUDENT) if (folder / name).exists())
    return f"{summary(read_result(folder))}\n\nThe {kept}, {RESULT} and {REPORT} are in {folder}"
