"""Keeping what a finished study hands over: its model, its student and its report."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import replace

from dopafed_client.boundary.entries import Failure, Release
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.home.folder import NodeFolder
from dopafed_client.home.pool import PoolFolder
from dopafed_client.node.troubles import from_server
from dopafed_common.errors import UserError
from dopafed_common.formats.documents import require_undamaged
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.description import description_in
from dopafed_common.reports.folder import MODEL, STUDENT, read_classifiers, write_run
from dopafed_common.reports.overlays import SHOWN, attention_figures
from dopafed_common.reports.result import OwnReleases, ReportImages, Stretch, result_of
from dopafed_common.study.terms import Study, Terms
from dopafed_common.wire.messages import Finish, Refused

log = logging.getLogger(__name__)


def keep_run(
    home: NodeFolder, ledger: Ledger, hospital: str, request: Finish, weights: bytes, machine: Machine
) -> None:
    """Write a finished study's run folder at this hospital. `weights` are the model's file and then the student's."""
    study = home.proposal(request.digest)
    folder = home.run_folder(study)
    with suppress(UserError):  # Only a run folder that is incomplete or damaged is written again.
        read_classifiers(folder)
        return
    with from_server():
        products = _products(study, weights, request.student_size, machine)
    releases = _own_releases(ledger, study.digest, hospital)
    images = _attention_images(home, study, products, machine)
    write_run(folder, study, products, result_of(study, request.outcome), images, releases)
    log.info("The study %s is finished. Its model is in %s", study.terms.name, folder)


def _products(study: Study, weights: bytes, student_size: int | None, machine: Machine) -> dict[str, bytes]:
    """Return the files for the run folder. Only the weights are the server's: the rest is from the approved study."""
    terms, products = study.terms, {}
    if student_size:
        if terms.distillation is None:
            raise UserError("The study has no student.")
        student = require_undamaged(weights[-student_size:], "The student")
        products[STUDENT] = Classifier(terms.distillation.student, terms.classes, student).encoded()
        weights = weights[:-student_size]
    if weights or (not products and terms.design.classifiers):
        require_undamaged(weights, "The model")
        products[MODEL] = Classifier(terms.model, terms.classes, weights, machine).encoded()
        if _is_the_validated_model(terms, weights):  # The result names this file by its hash, so it is kept as it is.
            products[MODEL] = weights
    return products


def _is_the_validated_model(terms: Terms, content: bytes) -> bool:
    if terms.validation is None or hashlib.sha256(content).hexdigest() != terms.validation.sha256:
        return False
    description = description_in(content)
    return description is not None and (description.model, description.classes) == (terms.model, terms.classes)


def _attention_images(
    home: NodeFolder, study: Study, products: dict[str, bytes], machine: Machine
) -> ReportImages | None:
    """Return the student's attention for the report, on public images and never on a patient's."""
    distillation, machine = study.terms.distillation, replace(machine, cache=machine.public_cache)
    if not distillation or STUDENT not in products:
        return None
    try:
        public = PoolFolder.of(home, study).verified()
        if not public:
            return None
        student = Classifier(distillation.student, study.terms.classes, products[STUDENT], machine)
        return attention_figures(student, public[:SHOWN], student.reader.read(public[:SHOWN]))
    except (UserError, Refused, ValueError) as error:  # The model is worth keeping without them.
        log.warning("The report has no images of the student's attention. %s", error)
        return None


def _own_releases(ledger: Ledger, digest: str, hospital: str) -> OwnReleases | None:
    """Return the hospital's own row in its report, for which it does not take the server's word.

    After a restore there is none, since the ledger may then lack some rounds.
    """
    if ledger.accounts()[digest].closed == "restored":
        return None
    released: list[Stretch] = []
    failed: list[Stretch] = []
    for _, entry in ledger.entries():
        if isinstance(entry, Release | Failure) and entry.digest == digest:
            rounds = released if isinstance(entry, Release) else failed
            rounds.append(Stretch(stage=entry.stage, first=entry.round, last=entry.round))
    return OwnReleases(hospital=hospital, released=Stretch.joined(released), failed=Stretch.joined(failed))
