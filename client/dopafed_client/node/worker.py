"""A study's work: all that needs a decoder, a model or the accountant. It never has the identity key.

Each request is a JSON header and a payload, so that `worker_process` can carry it to another process.
"""

import logging
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from dopafed_client.boundary.faults import Problem, counting
from dopafed_client.boundary.file_list import FileList
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pacing import Capacity, Pacer, Unpaced
from dopafed_client.boundary.presence import DataAbsent, Hashed
from dopafed_client.catalogue.problems import keep_problems, kept_problems
from dopafed_client.catalogue.stored import hashed_files, read_catalogue
from dopafed_client.consent.charges import is_over_the_caps
from dopafed_client.home.folder import NodeFolder
from dopafed_client.home.pool import PoolFolder
from dopafed_client.home.purge import clear_up, purge_features, purging_seconds
from dopafed_client.home.register import read_register
from dopafed_common.errors import DopafedError, RunError, UserError
from dopafed_common.identity.keys import SignedKey
from dopafed_common.inputs.machine import Machine
from dopafed_common.privacy.masks import Masker
from dopafed_common.progress import Progress
from dopafed_common.schema import Document, Hex32, Name
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import Finish, Refusal, Refused, Round

if TYPE_CHECKING:
    from dopafed_client.boundary.blanks import PacedWalk
    from dopafed_client.boundary.release import Agreement

log = logging.getLogger(__name__)

_RETRY_PREPARING, _RETRY_ABSENT_DATA = 60, 3


class Job(StrEnum):
    OPEN = "open"
    """With an `Opening` and the agreement key's secret. It is refused until the study is prepared."""
    ANSWER = "answer"
    FINISH = "finish"
    PRICE = "price"
    """With a digest. It is refused if the study is over the cap."""
    PURGE = "purge"
    TIDY = "tidy"
    """Drop the studies that are closed, or with a header all that are prepared. The reply is empty if none is left."""


class Opening(Document):
    digest: Hex32
    own_key: SignedKey


class Finishing(Document):
    hospital: Name
    """This one's name in the study."""
    request: Finish


class Work(Protocol):
    def do(self, job: Job, header: str = "", payload: bytes = b"") -> bytes: ...

    def close(self) -> None: ...


@dataclass
class OpenStudy:
    approval: int
    """Its place in the ledger."""
    agreement: "Agreement"
    key: bytes
    """The patient key that the walks' pseudonyms are under."""
    walks: "Future[dict[str, PacedWalk]]"
    pacer: Pacer
    problems: Counter[Problem]
    listed_exclusions: int
    """How many of the ledger's had been made before the list of files was read, which lacks their patients."""
    failed_query: tuple[str, bytes] | None = None
    """A stage and a query for which the machine failed. The node is not ready until it can take them."""
    exclusions: int = 0
    """How many of the ledger's the walks have obeyed."""
    since: float = field(default_factory=time.monotonic)
    last_reply: tuple[tuple[Round, bytes] | None, bytes] = (None, b"")
    """With the round and the query that it answered."""


class Worker:
    """Torch is imported by the jobs that need it, so that the others are quick."""

    def __init__(self, home: NodeFolder, machine: Machine, progress: Progress, *, is_simulated: bool = False) -> None:
        """A simulation's server has all the data, so nothing waits for it."""
        self._is_simulated = is_simulated
        self.only_stage: str | None = None
        """For a worker that will answer one round and end."""
        self._home = home
        self._machine = machine
        self._progress = progress
        self._ledger = home.ledger()
        self._open_studies: dict[str, OpenStudy] = {}
        self._preparer = ThreadPoolExecutor(max_workers=1)
        self._closing = threading.Event()

    def do(self, job: Job, header: str = "", payload: bytes = b"") -> bytes:
        jobs: dict[Job, Callable[[], bytes | None]] = {
            Job.OPEN: lambda: self._open(Opening.checked(header, "The opening"), payload),
            Job.ANSWER: lambda: self._answer(Round.checked(header, "The round"), payload),
            Job.FINISH: lambda: self._finish(Finishing.checked(header, "The result"), payload),
            Job.PRICE: lambda: self._price(header),
            Job.PURGE: self._purge,
            Job.TIDY: lambda: self._tidy(bool(header)),
        }
        return jobs[job]() or b""

    def close(self) -> None:
        self._closing.set()
        self._preparer.shutdown(cancel_futures=True)
        self._ledger.close()

    def wait_until_prepared(self, digest: str) -> None:
        self._open_studies[digest].walks.result()

    def _open(self, opening: Opening, secret: bytes) -> None:
        from dopafed_client.boundary.release import Agreement

        opened = self._current(opening.digest)
        if opened and opened.walks.done() and (error := opened.walks.exception()):
            wait = _RETRY_ABSENT_DATA if isinstance(error, DataAbsent) else _RETRY_PREPARING
            if time.monotonic() < opened.since + wait:
                name = opened.agreement.study.terms.name
                raise RunError(f"Could not prepare for {name}, and will keep trying: {in_words(error)}")
            opened = None
        if opened is None:
            study, account = self._home.proposal(opening.digest), self._ledger.open_account(opening.digest)
            public = PoolFolder.of(self._home, study).verified() if study.terms.distillation else []
            if public is None:
                raise Refused(Refusal.NEEDS_PUBLIC_IMAGES)
            agreement = Agreement(study, opening.own_key, Masker(secret))
            key, problems = self._home.patient_key(), Counter[Problem]()
            problems["vector"] = kept_problems(self._home, study.digest)["vector"]  # The others are counted anew.
            pacer = self._pacer(account.approval.capacity)
            listed = len(self._ledger.exclusions())
            walks = self._preparer.submit(self._prepare, study, public, key, pacer, problems)
            self._open_studies[study.digest] = OpenStudy(account.number, agreement, key, walks, pacer, problems, listed)
        self._obey_exclusions(opened := self._ready(opening.digest))
        if opened.failed_query:
            opened.walks.result()[opened.failed_query[0]].take_query(opened.failed_query[1])
            opened.failed_query = None

    def _answer(self, request: Round, query: bytes) -> bytes:
        from dopafed_client.boundary.release import release

        opened = self._ready(request.digest)
        if opened.last_reply[0] != (request, query):
            self._obey_exclusions(opened)
            walks = opened.walks.result()

            def window() -> AbstractContextManager[None]:
                return walks[request.stage].window()

            try:
                with counting(opened.problems):
                    reply = release(request, query, opened.agreement, walks, self._ledger, opened.exclusions, window)
            except RunError:
                opened.failed_query = request.stage, query
                raise
            if opened.pacer.is_paced or opened.problems.total():  # A write only after a problem would show in the time.
                keep_problems(self._home, request.digest, opened.problems)
            opened.last_reply = (request, query), reply
            planned = opened.agreement.study.terms.stage(request.stage).rounds
            self._progress(f"Rounds of {request.stage}", request.number, planned)
        # The operator may have withdrawn, or approved other files, while the round was being computed.
        return self._ready(request.digest).last_reply[1]

    def _obey_exclusions(self, opened: OpenStudy) -> None:
        while len(exclusions := self._ledger.exclusions()) > opened.exclusions:
            try:
                register = read_register(self._home, exclusions)
            except UserError:
                if self._ledger.exclusions() == exclusions:
                    raise
                continue  # A further exclusion has just replaced the register.
            digest = opened.agreement.study.digest
            if self._home.patient_key() != opened.key:  # Then the walks would recognise nobody in the register.
                del self._open_studies[digest]
                raise Refused(Refusal.PREPARING)
            dataset = self._ledger.accounts()[digest].approval.dataset
            walks, excluded = opened.walks.result().values(), register.pseudonyms(dataset, self._ledger.caps())
            seconds = opened.pacer.capacity.listing_seconds
            if len(exclusions) > opened.listed_exclusions:
                seconds = sum(walk.leaving_seconds for walk in walks)
            with opened.pacer.window(seconds):
                for walk in walks:
                    walk.leave_out(excluded)
            opened.exclusions = len(exclusions)

    def _finish(self, finishing: Finishing, weights: bytes) -> None:
        from dopafed_client.node.hand_over import keep_run

        keep_run(self._home, self._ledger, finishing.hospital, finishing.request, weights, self._machine)
        self._open_studies.pop(finishing.request.digest, None)

    def _price(self, digest: str) -> None:
        if is_over_the_caps(self._home.proposal(digest).terms, self._ledger.caps()):
            raise Refused(Refusal.OVER_THE_CAP)

    def _purge(self) -> None:
        with self._pacer(Capacity()).window(purging_seconds(self._ledger)):
            clear_up(self._home, self._ledger)

    def _pacer(self, capacity: Capacity) -> Pacer:
        return Unpaced() if self._is_simulated else Pacer(capacity)

    def _tidy(self, is_server_gone: bool) -> bytes:
        for digest, opened in list(self._open_studies.items()):
            if opened.walks.done() and (is_server_gone or self._ledger.accounts()[digest].closed):
                del self._open_studies[digest]
        return b"open" if self._open_studies else b""

    def _current(self, digest: str) -> OpenStudy | None:
        approval, opened = self._ledger.open_account(digest).number, self._open_studies.get(digest)
        return opened if opened and opened.approval == approval else None  # It may have been withdrawn and approved.

    def _ready(self, digest: str) -> OpenStudy:
        opened = self._current(digest)
        if opened is None or not opened.walks.done() or opened.walks.exception():
            raise Refused(Refusal.PREPARING)
        return opened

    def _prepare(
        self, study: Study, public: list[Path], key: bytes, pacer: Pacer, problems: Counter[Problem]
    ) -> "dict[str, PacedWalk]":
        from dopafed_client.boundary.preparation import prepare

        with closing(self._home.ledger()) as ledger:
            account = ledger.open_account(study.digest)

            def progress(job: str, done: int, total: int) -> None:
                ledger.accounts()
                if self._closing.is_set() or account.closed:
                    raise CancelledError
                self._progress(job, done, total)

            def catalogued() -> Iterator[Hashed]:
                with suppress(UserError):  # A study that is older than the catalogue has only its own files.
                    yield from hashed_files(read_catalogue(self._home, ledger, account.approval.dataset))

            with pacer.window(pacer.capacity.listing_seconds):
                files = self._file_list(ledger, study.digest)
            try:
                with counting(problems):
                    walks = prepare(
                        files, public, study.terms, key, self._machine, progress, self.only_stage, catalogued, pacer
                    )
                keep_problems(self._home, study.digest, problems)
                return walks
            finally:
                # Either may have come while this was embedding, or an exclusion while an earlier worker was.
                if ledger.exclusions() or account.closed:
                    with pacer.window(purging_seconds(ledger)):
                        purge_features(self._home, ledger)

    def _file_list(self, ledger: Ledger, digest: str) -> FileList:
        while True:
            approval = ledger.accounts()[digest].approval
            try:
                return self._home.file_list(approval)
            except UserError:
                if ledger.accounts()[digest].approval == approval:  # Otherwise an exclusion has just replaced it.
                    raise


def flush_subnormals() -> None:
    """Do as `without_subnormals` does, for the rest of a worker's process. Call it before any thread computes."""
    import torch

    torch.set_flush_denormal(True)


def in_words(error: BaseException) -> str:
    is_expected = isinstance(error, DopafedError | OSError)
    return str(error) if is_expected else "".join([f"{error}\n", *traceback.format_exception(error)]).rstrip()
