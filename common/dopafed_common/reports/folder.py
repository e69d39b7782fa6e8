"""The run folder, which is the same at the server and at every hospital.

Each file is written whole or not at all, and the result comes last, so a folder with a result is complete. A model is
checked against its own hash when it is read, and the study against the result's digest. The folder that `adapt` writes
has adaptation.json in place of a study and a result.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import safetensors

from dopafed_common.display import Shown
from dopafed_common.errors import UserError
from dopafed_common.formats.documents import RESTORE_MODEL, require_undamaged
from dopafed_common.models.description import read_private_model
from dopafed_common.places import MODEL, STUDENT
from dopafed_common.reports.adaptation import Adaptation, OwnModels, adaptation_page, adaptation_summary
from dopafed_common.reports.report import files_for_a_paper, report
from dopafed_common.reports.result import OwnReleases, ReportImages, Result
from dopafed_common.reports.summary import short_summary, summary
from dopafed_common.schema import Document
from dopafed_common.storage import write_whole
from dopafed_common.study.terms import Study

STUDY = "study.json"
VOTES = "votes.safetensors"
REPORT_IMAGES = "attention.json"
RELEASES = "releases.json"
REPORT = "report.html"
SUMMARY = "summary.txt"
RESULT = "result.json"
ADAPTATION = "adaptation.json"
OWN_MODELS = "own-models.json"

_Kind = TypeVar("_Kind", bound=Document)


def write_run(
    folder: Path,
    study: Study,
    products: Mapping[str, bytes],
    result: Result,
    images: ReportImages | None = None,
    own: OwnReleases | None = None,
) -> None:
    """Write a finished run's files. `products` are those of MODEL, STUDENT and VOTES that the run has."""
    write_whole(folder / STUDY, study.document)
    for name, content in products.items():
        write_whole(folder / name, content)
    if images:
        write_whole(folder / REPORT_IMAGES, images.encoded())
    if own:
        write_whole(folder / RELEASES, own.encoded())
    write_whole(folder / REPORT, report(study, result, images, own).encode())
    write_whole(folder / SUMMARY, summary(result, own).encode() + b"\n")
    write_whole(folder / RESULT, result.encoded())


def read_products(folder: Path, names: Iterable[str] = (MODEL, STUDENT, VOTES)) -> dict[str, bytes]:
    """Return those of the named files that the folder has, each checked against its hash."""
    return {name: _read_product(folder / name) for name in names if (folder / name).exists()}


def _read_product(path: Path) -> bytes:
    if path.name != VOTES:
        return read_private_model(path)[1]
    content = require_undamaged(path.read_bytes(), str(path))
    try:  # Damage at the very start can take the hash with it.
        with safetensors.safe_open(path, "np"):
            return content
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}.") from None


def read_classifiers(folder: Path) -> dict[str, bytes]:
    """Return the files of a finished run's model and student, as far as its result says that it has them."""
    result = read_result(folder)
    names = [name for name, is_there in ((MODEL, result.has_model), (STUDENT, result.student.network)) if is_there]
    for name in names:
        if not (folder / name).exists():
            raise UserError(f"{folder / name} is missing. {RESTORE_MODEL}")
    return read_products(folder, names)


def report_of(folder: Path) -> str:
    """Return a finished run's report, made again from its files."""
    adaptation = read_adaptation(folder)
    if adaptation:
        return adaptation_page(adaptation)
    result, own, own_models = read_result(folder), _if_there(OwnReleases, folder / RELEASES), read_own_models(folder)
    return report(read_study(folder, result.digest), result, read_report_images(folder), own, own_models=own_models)


def write_for_a_paper(folder: Path, out: Path) -> list[str]:
    """Write a run's tables and figures to the folder `out`, and return the files' names."""
    result = read_result(folder)
    found = files_for_a_paper(read_study(folder, result.digest), result)
    taken = [name for name in found if (out / name).exists()]
    if taken:
        raise UserError(f"{out / taken[0]} already exists. Choose another folder.")
    for name, text in found.items():
        write_whole(out / name, text.encode())
    return list(found)


def write_adaptation(folder: Path, adaptation: Adaptation, model: bytes) -> None:
    """Write a hospital's own model and its report. Only the owner can read them, since none is private."""
    write_whole(folder / MODEL, model, private=True)
    write_whole(folder / REPORT, adaptation_page(adaptation).encode(), private=True)
    write_whole(folder / SUMMARY, adaptation_summary(adaptation).encode() + b"\n", private=True)
    write_whole(folder / ADAPTATION, adaptation.encoded(), private=True)


def add_own_models(folder: Path, own_models: OwnModels) -> None:
    """Add the scores of the hospitals' own models to a simulation's folder and to its report."""
    write_whole(folder / OWN_MODELS, own_models.encoded())
    write_whole(folder / REPORT, report_of(folder).encode())


def read_adaptation(folder: Path) -> Adaptation | None:
    """Return adaptation.json, or None if the folder has none."""
    return _if_there(Adaptation, folder / ADAPTATION)


def read_own_models(folder: Path) -> OwnModels | None:
    """Return own-models.json, or None if the folder has none."""
    return _if_there(OwnModels, folder / OWN_MODELS)


def read_origin(folder: Path) -> Result | Adaptation:
    """Return the document that says where the folder's model comes from."""
    return read_adaptation(folder) or read_result(folder)


def is_ordered(folder: Path) -> bool:
    """Say whether the classes of the folder's model are grades."""
    adaptation = read_adaptation(folder)
    if adaptation:
        return adaptation.ordered
    return (folder / STUDY).exists() and read_study(folder).terms.ordered


def read_report_images(folder: Path) -> ReportImages | None:
    """Return the report's images, or None if the folder has none."""
    return _if_there(ReportImages, folder / REPORT_IMAGES)


def _if_there(kind: type[_Kind], path: Path) -> _Kind | None:
    return kind.checked(path.read_bytes(), str(path)) if path.exists() else None


def read_study(folder: Path, digest: str | None = None) -> Study:
    """Return a run's study. With `digest`, from the run's result or journal, refuse a file that has another."""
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
    """Return a finished run's result, or say why the folder has none."""
    if (folder / ADAPTATION).is_file():
        raise UserError(
            f"{folder} holds a hospital's own model, which is not private. Give the folder of a study's run."
        )
    if not (folder / RESULT).is_file():
        raise UserError(f"{folder} has no {RESULT}. Give the folder of a finished run.")
    return Result.checked((folder / RESULT).read_bytes(), str(folder / RESULT))


def closing_words(folder: Path) -> str:
    """Return the short summary that a command prints at the end of a run."""
    return short_summary(read_result(folder), read_own_models(folder), folder / REPORT)


def shown_result(folder: Path) -> Shown:
    """Return a finished run's result.json, which shows itself as the report or as the short summary."""
    return Shown(json.loads(read_result(folder).encoded()), page=report_of(folder), words=closing_words(folder))
