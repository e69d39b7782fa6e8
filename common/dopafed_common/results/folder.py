"""The run folder, which is the same at the server and at every hospital."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors

from dopafed_common.checksum import RESTORE_MODEL, require_undamaged
from dopafed_common.errors import UserError
from dopafed_common.results.pages.report import report
from dopafed_common.results.pictures import AttentionPictures
from dopafed_common.results.releases import OwnReleases
from dopafed_common.results.result import Result
from dopafed_common.results.summary import summary
from dopafed_common.storage import write_whole
from dopafed_common.study.terms import Study

STUDY = "study.json"
MODEL = "model.safetensors"
STUDENT = "student.safetensors"
VOTES = "votes.safetensors"
PICTURES = "attention.json"
RELEASES = "releases.json"
REPORT = "report.html"
SUMMARY = "summary.txt"
RESULT = "result.json"


def write_run(
    folder: Path,
    study: Study,
    products: Mapping[str, bytes],
    result: Result,
    pictures: AttentionPictures | None = None,
    own: OwnReleases | None = None,
) -> None:
    """`products` are those of MODEL, STUDENT and VOTES that the run has."""
    write_whole(folder / STUDY, study.document)
    for name, content in products.items():
        write_whole(folder / name, content)
    if pictures:
        write_whole(folder / PICTURES, pictures.encoded())
    if own:
        write_whole(folder / RELEASES, own.encoded())
    write_whole(folder / REPORT, report(study, result, pictures, own).encode())
    write_whole(folder / SUMMARY, summary(result, own).encode() + b"\n")
    write_whole(folder / RESULT, result.encoded())  # Last, so that a folder with a result is complete.


def read_products(folder: Path, names: Iterable[str] = (MODEL, STUDENT, VOTES)) -> dict[str, bytes]:
    """Those that the folder has, each checked against its hash."""
    return {name: _read_product(folder / name) for name in names if (folder / name).exists()}


def _read_product(path: Path) -> bytes:
    content = require_undamaged(path.read_bytes(), str(path), "" if path.name == VOTES else RESTORE_MODEL)
    try:  # Damage at the very start can take the hash with it.
        with safetensors.safe_open(path, "np"):
            return content
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}.") from None


def read_classifiers(folder: Path) -> dict[str, bytes]:
    """The model and the student of a finished run, as far as its result says that it has them."""
    result = read_result(folder)
    names = [MODEL] * result.has_completed("training") + [STUDENT] * bool(result.student.network)
    for name in names:
        if not (folder / name).exists():
            raise UserError(f"{folder / name} is missing. {RESTORE_MODEL}")
    return read_products(folder, names)


def report_of(folder: Path) -> str:
    """A finished run's report, written again."""
    result, path = read_result(folder), folder / RELEASES
    own = OwnReleases.checked(path.read_bytes(), str(path)) if path.exists() else None
    return report(read_study(folder, result.digest), result, read_pictures(folder), own)


def read_pictures(folder: Path) -> AttentionPictures | None:
    return (
        AttentionPictures.checked((folder / PICTURES).read_bytes(), str(folder / PICTURES))
        if (folder / PICTURES).exists()
        else None
    )


def read_study(folder: Path, digest: str | None = None) -> Study:
    """`digest` is what the run's result or journal says that the study has."""
    path = folder / STUDY
    if digest and not (path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == digest):
        state = (
            "is damaged, or is another study's: it does not have this run's digest" if path.exists() else "is missing"
        )
        raise UserError(
            f"{path} {state}. Put it back from a backup. Each hospital also has it, as node/proposals/{digest}.json "
            "in its home."
        )
    return Study.read(path.read_bytes(), str(path))


def read_result(folder: Path) -> Result:
    if not (folder / RESULT).is_file():
        raise UserError(f"{folder} has no {RESULT}. Give the folder of a finished run.")
    return Result.checked((folder / RESULT).read_bytes(), str(folder / RESULT))


def closing_words(folder: Path) -> str:
    kept = ", the ".join(Path(name).stem for name in (MODEL, STUDENT) if (folder / name).exists())
    return f"{summary(read_result(folder))}\n\nThe {kept}, {RESULT} and {REPORT} are in {folder}"
