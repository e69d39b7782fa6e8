"""A study's work: all that needs a decoder, a model or the accountant. It never has the identity key.

The participant gives the worker one `Job` at a time, as a JSON header and a payload, so that `worker_process` can carry
it to another process. The first OPEN for a study starts to prepare it on a thread, and OPEN is refused until that is
done. The worker then holds an `OpenStudy`. Each ANSWER first takes out any newly excluded patients, and then calls
`release`. The last reply is kept in memory, so that a round which is asked again is never computed again.
"""

import logging
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from dopafed_client.boundary.faults import DataAbsent, Hashed, Problem, counting
from dopafed_client.boundary.file_list import FileList
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pacing import Capacity, Pacer
from dopafed_client.catalogue.skipped import keep_problems, kept_problems
from dopafed_client.catalogue.stored import hashed_files, read_catalogue
from dopafed_client.consent.charges import is_over_the_caps
from dopafed_client.home.folder import NodeFolder
from dopafed_client.home.pool import PoolFolder
from dopafed_client.home.purge import clear_up, purge_features, purging_seconds
from dopafed_client.home.register import read_register
from dopafed_common.display import Progress
from dopafed_common.errors import DopafedError, RunError, UserError
from dopafed_common.identity.keys import SignedKey
from dopafed_common.inputs.machine import Machine
from dopafed_common.privacy.masks import Masker
from dopafed_common.schema import Document, Hex32, Name
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import Finish, Refusal, Refused, Round

if TYPE_CHECKING:
    from dopafed_client.boundary.blanks import PacedSource
    from dopafed_client.boundary.release import Agreement

log = logging.getLogger(__name__)

_RETRY_PREPARING, _RETRY_ABSENT_DATA = 60, 3


class Job(StrEnum):
    """What a worker can be asked to do."""

    OPEN = "open"
    """Prepare a study, given an `Opening` and the agreement key's secret. It is refused until that is done."""
    ANSWER = "answer"
    """Answer a `Round`, given its query."""
    FINISH = "finish"
    """Keep a study's result, given a `Finishing` and the weights."""
    PRICE = "price"
    """Price a proposed study, given its digest. It is refused if the study is over the cap."""
    PURGE = "purge"
    """Remove what the home has of excluded patients and closed studies."""
    TIDY = "tidy"
    """Drop the studies that are closed, or with a header all that are prepared. The reply is empty if none is left."""


class Opening(Document):
    """The header of an OPEN job."""

    digest: Hex32
    own_key: SignedKey


class Finishing(Document):
    """The header of a FINISH job."""

    hospital: Name
    """This hospital's name in the study."""
    request: Finish


class Work(Protocol):
    """A worker, in this process or in another."""

    def do(self, job: Job, header: str = "", payload: bytes = b"") -> bytes:
        """Do a job and return its reply, or raise Refused or a DopafedError."""

    def silent_since(self) -> float | None:
        """Return the Unix time of the worker's last sign of life, if it has a process of its own."""

    def close(self) -> None:
        """Stop all work."""


@dataclass
class OpenStudy:
    """A study that is prepared, or is being prepared."""

    approval: int
    """The serial number of its approval."""
    agreement: "Agreement"
    key: bytes
    """The patient key that the sources' pseudonyms are under."""
    sources: "Future[dict[str, PacedSource]]"
    pacer: Pacer
    problems: Counter[Problem]
    listed_exclusions: int
    """How many exclusions had been made when the list of files was read. That list already lacks their patients."""
    failed_query: tuple[str, bytes] | None = None
    """A stage and a query for which the machine failed. The node is not ready until it can take them."""
    exclusions: int = 0
    """How many of the ledger's exclusions the sources have obeyed."""
    since: float = field(default_factory=time.monotonic)
    last_reply: tuple[tuple[Round, bytes] | None, bytes] = (None, b"")
    """The last round with its query, and the reply to it."""


class Worker:
    """A worker in this process. Torch is imported only by the jobs that need it, so that the others are quick."""

    def __init__(
        self, home: NodeFolder, machine: Machine, progress: Progress, pacer: Callable[[Capacity], Pacer] = Pacer
    ) -> None:
        """Open the ledger. `pacer` makes the windows for a dataset of some capacity."""
        self.only_stage: str | None = None
        """The one stage to prepare, for a worker that will answer one round and end."""
        self._pacer = pacer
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

    def silent_since(self) -> float | None:
        return None

    def close(self) -> None:
        self._closing.set()
        self._preparer.shutdown(cancel_futures=True)
        self._ledger.close()

    def wait_until_prepared(self, digest: str) -> None:
        """Block until the preparation that an OPEN job has started ends, and raise its error if it has one."""
        self._open_studies[digest].sources.result()

    def _open(self, opening: Opening, secret: bytes) -> None:
        opened = self._current(opening.digest)
        if opened is None or _is_due_again(opened):
            self._start_preparing(opening, secret)
        opened = self._ready(opening.digest)
        self._obey_exclusions(opened)
        if opened.failed_query:
            stage, query = opened.failed_query
            opened.sources.result()[stage].take_query(query)
            opened.failed_query = None

    def _start_preparing(self, opening: Opening, secret: bytes) -> None:
        from dopafed_client.boundary.release import Agreement

        study, account = self._home.proposal(opening.digest), self._ledger.open_account(opening.digest)
        public = PoolFolder.of(self._home, study).verified() if study.terms.distillation else []
        if public is None:
            raise Refused(Refusal.NEEDS_PUBLIC_IMAGES)
        agreement = Agreement(study, opening.own_key, Masker(secret))
        key, problems = self._home.patient_key(), Counter[Problem]()
        problems["vector"] = kept_problems(self._home, study.digest)["vector"]  # The others are counted anew.
        pacer = self._pacer(account.approval.capacity)
        listed = len(self._ledger.exclusions())
        sources = self._preparer.submit(self._prepare, study, public, key, pacer, problems)
        self._open_studies[study.digest] = OpenStudy(account.number, agreement, key, sources, pacer, problems, listed)

    def _answer(self, request: Round, query: bytes) -> bytes:
        from dopafed_client.boundary.release import release

        opened = self._ready(request.digest)
        if opened.last_reply[0] != (request, query):
            self._obey_exclusions(opened)
            sources = opened.sources.result()

            def window() -> AbstractContextManager[None]:
                return sources[request.stage].window()

            try:
                with counting(opened.problems):
                    reply = release(request, query, opened.agreement, sources, self._ledger, opened.exclusions, window)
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
        """Take the patients of every new exclusion out of a prepared study, inside a window."""
        while True:
            exclusions = self._ledger.exclusions()
            if len(exclusions) <= opened.exclusions:
                return
            try:
                register = read_register(self._home, exclusions)
            except UserError:
                if self._ledger.exclusions() == exclusions:
                    raise
                continue  # A further exclusion has just replaced the register.
            digest = opened.agreement.study.digest
            if self._home.patient_key() != opened.key:  # Then the sources would recognise nobody in the register.
                del self._open_studies[digest]
                raise Refused(Refusal.PREPARING)
            dataset = self._ledger.accounts()[digest].approval.dataset
            sources, excluded = opened.sources.result().values(), register.pseudonyms(dataset, self._ledger.caps())
            seconds = opened.pacer.capacity.listing_seconds
            if len(exclusions) > opened.listed_exclusions:
                seconds = sum(source.exclusion_seconds for source in sources)
            with opened.pacer.window(seconds):
                for source in sources:
                    source.leave_out(excluded)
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

    def _tidy(self, is_server_gone: bool) -> bytes:
        for digest, opened in list(self._open_studies.items()):
            if opened.sources.done() and (is_server_gone or self._ledger.accounts()[digest].closed):
                del self._open_studies[digest]
        return b"open" if self._open_studies else b""

    def _current(self, digest: str) -> OpenStudy | None:
        """Return the open study, unless it has been withdrawn and approved again since it was prepared."""
        approval, opened = self._ledger.open_account(digest).number, self._open_studies.get(digest)
        return opened if opened and opened.approval == approval else None

    def _ready(self, digest: str) -> OpenStudy:
        """Return a study that is open in the ledger and prepared, or refuse."""
        opened = self._current(digest)
        if opened is None or not opened.sources.done() or opened.sources.exception():
            raise Refused(Refusal.PREPARING)
        return opened

    def _prepare(
        self, study: Study, public: list[Path], key: bytes, pacer: Pacer, problems: Counter[Problem]
    ) -> "dict[str, PacedSource]":
        """Read the approved files, and return each stage's source. This runs on a thread, with a ledger of its own."""
        from dopafed_client.boundary.preparation import prepare

        with self._home.ledger() as ledger:
            account = ledger.open_account(study.digest)

            def progress(job: str, done: int, total: int) -> None:
                ledger.accounts()  # This brings `account` up to date.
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
                    sources = prepare(
                        files, public, study.terms, key, self._machine, progress, self.only_stage, catalogued, pacer
                    )
                keep_problems(self._home, study.digest, problems)
                return sources
            finally:
                # An exclusion or the study's end may have come while this worker or an earlier one was embedding.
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


def _is_due_again(opened: OpenStudy) -> bool:
    """Return whether a preparation has failed and should be repeated. Until that is due, raise its error."""
    error = opened.sources.exception() if opened.sources.done() else None
    if error is None:
        return False
    wait = _RETRY_ABSENT_DATA if isinstance(error, DataAbsent) else _RETRY_PREPARING
    if time.monotonic() < opened.since + wait:
        name = opened.agreement.study.terms.name
        raise RunError(f"Could not prepare for {name}, and will keep trying: {in_words(error)}")
    return True


def flush_subnormals() -> None:
    """Treat subnormal numbers as zero for the rest of this process. Call it before any thread computes."""
    import torch

    torch.set_flush_denormal(True)


def in_words(error: BaseException) -> str:
    """Return an error's message, with its traceback if it is a defect and not a fault that dopafed expects."""
    if isinstance(error, DopafedError | OSError):
        return str(error)
    return "".join([f"{error}\n", *traceback.format_exception(error)]).rstrip()
