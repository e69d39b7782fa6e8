"""A hospital's answers to the server's requests, with no network in sight."""

import logging
import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from dopafed_client.boundary.entries import Approval, Closing
from dopafed_client.boundary.preparation import prepare
from dopafed_client.boundary.presence import DataAbsent
from dopafed_client.boundary.release import release
from dopafed_client.boundary.roster import Agreement
from dopafed_client.boundary.walk import Walk
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.pool import PoolFolder
from dopafed_client.node.own_releases import own_releases
from dopafed_client.node.troubles import Troubles
from dopafed_common.checksum import require_undamaged
from dopafed_common.errors import DopafedError, UserError
from dopafed_common.identity.keys import SignedKey, public_identity
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.progress import Progress
from dopafed_common.results.attention import SHOWN, pictures_of
from dopafed_common.results.folder import MODEL, STUDENT, read_classifiers, write_run
from dopafed_common.results.pictures import AttentionPictures
from dopafed_common.results.result import result_of
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import Finish, Introduction, PoolHeld, PoolPart, Refusal, Refused, Round

log = logging.getLogger(__name__)

_RETRY_PREPARING, _RETRY_ABSENT_DATA = 60, 3
_LARGEST_STUDY = 2**20
_LEAST_ROOM = 2**24


@dataclass
class OpenStudy:
    approval: Approval
    agreement: Agreement
    walks: Future[dict[str, Walk]]
    since: float = field(default_factory=time.monotonic)
    last_reply: tuple[tuple[Round, bytes] | None, bytes] = (None, b"")
    """With the round and the query that it answered."""


class Participant:
    def __init__(self, home: NodeHome, machine: Machine, progress: Progress) -> None:
        self._home = home
        self._machine = machine
        self._progress = progress
        self._ledger = home.ledger()
        self._ledger.head()  # An altered ledger is found at the start, and not at the first request.
        self._open_studies: dict[str, OpenStudy] = {}
        self._preparer = ThreadPoolExecutor(max_workers=1)
        self._closing = threading.Event()
        self._troubles = Troubles()
        with suppress(Refused):  # The node starts all the same, and is ready once the ledger is mended.
            self._require_recording()

    def introduce(self) -> Introduction:
        return Introduction(hospital=self._home.membership.hospital)

    def offer(self, document: bytes) -> SignedKey:
        """Say whether this hospital is ready for a study. That costs nothing."""
        with _from_server():
            if len(document) > _LARGEST_STUDY:
                raise UserError("The study is too long.")
            study = Study.read(document)
        hospital = self._home.membership.hospital
        if study.terms.hospitals.get(hospital) != public_identity(self._home.identity):
            raise Refused(Refusal.NOT_LISTED)
        if self._home.keep_proposal(study):
            log.info("The study %s is proposed. Read it with `dopafed node review`.", study.terms.name)
        self._ledger.open_account(study.digest)
        self._require_room()
        self._require_recording()

        opened = self._open_studies.get(study.digest)
        if opened and opened.walks.done() and (error := opened.walks.exception()):
            wait = _RETRY_ABSENT_DATA if isinstance(error, DataAbsent) else _RETRY_PREPARING
            if time.monotonic() < opened.since + wait:
                raise Refused(Refusal.LOCAL_FAULT)
            opened = None
        if opened is None:
            self._open(study)
        return self._ready(study.digest).agreement.own_key

    def take_pool(self, header: str, content: bytes) -> PoolHeld:
        """Keep some of an approved study's public images."""
        with _from_server():
            part = PoolPart.checked(header, "The public images")
        self._ledger.open_account(part.digest)
        pool = self._pool(self._home.proposal(part.digest))
        with _from_server():
            return PoolHeld(images=pool.add(part.first, part.sizes, content))

    def answer(self, header: str, query: bytes) -> bytes:
        with _from_server():
            request = Round.checked(header, "The round")
        opened = self._ready(request.digest)
        if opened.last_reply[0] != (request, query):
            self._require_room()
            walks = opened.walks.result()
            try:
                reply = release(request, query, opened.agreement, walks, self._ledger)
            except UserError:
                self._require_recording()  # This is too slow to ask before every round.
                raise
            opened.last_reply = (request, query), reply
            planned = opened.agreement.study.terms.stage(request.stage).rounds
            self._progress(f"Rounds of {request.stage}", request.number, planned)
        # The operator may have withdrawn, or approved other files, while the round was being computed.
        return self._ready(request.digest).last_reply[1]

    def finish(self, header: str, weights: bytes) -> bytes:
        """Keep the finished model and student, and close the study."""
        with _from_server():
            request = Finish.checked(header, "The result")
        account = self._ledger.accounts().get(request.digest)
        if account is None:
            raise Refused(Refusal.NOT_APPROVED)
        study = self._home.proposal(request.digest)
        folder = self._home.run_folder(study)
        with suppress(Refused):  # The model is worth keeping even if the ledger takes no entry.
            self._require_recording()
        if not _is_whole(folder):
            with _from_server():
                products = _products(study, weights, request.student_size, self._machine)
            own = own_releases(self._ledger, study.digest, self._home.membership.hospital)
            write_run(folder, study, products, result_of(study, request.outcome), self._pictures(study, products), own)
            log.info("The study %s is finished. Its model is in %s", study.terms.name, folder)
        if not account.closed:
            self._ledger.record(Closing(digest=study.digest, reason="finished"))
        self._open_studies.pop(study.digest, None)
        shutil.rmtree(self._home.pool_folder(study.digest), ignore_errors=True)
        return b""

    def close(self) -> None:
        self._closing.set()
        self._preparer.shutdown(cancel_futures=True)
        self._ledger.close()

    def _pictures(self, study: Study, products: dict[str, bytes]) -> AttentionPictures | None:
        """For the report: the student on the server's public images, and never on a patient's."""
        distillation, machine = study.terms.distillation, replace(self._machine, cache=self._machine.public_cache)
        try:
            if not distillation or STUDENT not in products or not (public := self._pool(study).verified()):
                return None
            student = Classifier(distillation.student, study.terms.classes, products[STUDENT], machine)
            return pictures_of(student, public[:SHOWN], student.reader.read(public[:SHOWN]))
        except (UserError, Refused, ValueError) as error:  # The model is worth keeping without them.
            log.warning("The report has no pictures of the student's attention. %s", error)
            return None

    def _open(self, study: Study) -> None:
        approval = self._ledger.open_account(study.digest).approval
        public = self._pool(study).verified() if study.terms.distillation else []
        if public is None:
            raise Refused(Refusal.NEEDS_PUBLIC_IMAGES)
        walks = self._preparer.submit(self._prepare, study, approval, public)
        self._open_studies[study.digest] = OpenStudy(approval, self._agreement(study), walks)

    def _agreement(self, study: Study) -> Agreement:
        return Agreement(study, self._home.membership.hospital, self._home.identity)

    def _require_recording(self) -> None:
        """Refuse unless the ledger takes entries. A round that an earlier fault cut short is recorded now."""
        try:
            self._ledger.require_writable()
            self._ledger.record_failure()
        except (UserError, OSError) as error:
            self._troubles.report("ledger", f"This node releases nothing until its ledger is mended. {error}")
            raise Refused(Refusal.LOCAL_FAULT) from None
        self._troubles.end("ledger", "The ledger can be written again.")

    def _require_room(self) -> None:
        """A release that cannot be recorded is not sent, so to say "ready" with a full disk would only lose a round."""
        if shutil.disk_usage(self._home.folder).free < _LEAST_ROOM:
            words = f"The disk of {self._home.folder} is full. This node releases nothing until there is room."
            self._troubles.report("disk", words, logging.WARNING)
            raise Refused(Refusal.LOCAL_FAULT)
        self._troubles.end("disk", "The disk has room again.")

    def _pool(self, study: Study) -> PoolFolder:
        if study.terms.distillation is None:
            raise Refused(Refusal.MALFORMED)
        return PoolFolder(self._home.pool_folder(study.digest), study.terms.distillation.pool)

    def _ready(self, digest: str) -> OpenStudy:
        approval = self._ledger.open_account(digest).approval
        opened = self._open_studies.get(digest)
        if opened and opened.approval != approval:  # Withdrawn, then approved with other files.
            del self._open_studies[digest]
            opened = None
        if opened is None or not opened.walks.done() or opened.walks.exception():
            raise Refused(Refusal.PREPARING)
        return opened

    def _prepare(self, study: Study, approval: Approval, public: list[Path]) -> dict[str, Walk]:
        def progress(job: str, done: int, total: int) -> None:
            if self._closing.is_set():
                raise CancelledError
            self._progress(job, done, total)

        try:
            files, key = self._home.file_list(approval), self._home.patient_key()
            walks = prepare(files, public, study.terms, key, self._machine, progress)
        except Exception as error:
            if not self._closing.is_set():
                words = f"Could not prepare for {study.terms.name}, and will keep trying: {error}"
                self._troubles.report(study.digest, words, traceback=not isinstance(error, DopafedError | OSError))
            raise
        self._troubles.end(study.digest, f"This node is now ready for {study.terms.name}.")
        return walks


def _is_whole(folder: Path) -> bool:
    """Whether a run folder is complete and undamaged. Only one that is not is written again."""
    try:
        read_classifiers(folder)
    except UserError:
        return False
    return True


def _products(study: Study, weights: bytes, student_size: int | None, machine: Machine) -> dict[str, bytes]:
    """The files for the run folder. Only the weights are the server's: the rest comes from the approved study."""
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
    return products


@contextmanager
def _from_server() -> Iterator[None]:
    """A mistake in here is the server's, not ours."""
    try:
        yield
    except UserError as error:
        log.warning("Refused a request from the server. %s", error)
        raise Refused(Refusal.MALFORMED) from None
