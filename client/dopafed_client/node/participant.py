"""A hospital's answers to the server's requests, with no network in sight.

The participant holds the identity key, and decides from the ledger and the machine's health whether the hospital is
ready. It reads no patient. What needs the data, a model or the accountant, it hands to a worker.
"""

import logging
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Literal, NamedTuple

from dopafed_client.boundary.entries import Closing
from dopafed_client.boundary.pacing import Unpaced, padded_to
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.pool import PoolFolder
from dopafed_client.node.troubles import Troubles, from_server
from dopafed_client.node.worker import Finishing, Job, Opening, Work, Worker
from dopafed_client.node.worker_process import WorkerProcess
from dopafed_common.display import Progress
from dopafed_common.errors import DopafedError, UserError
from dopafed_common.identity.keys import SignedKey, public_identity
from dopafed_common.inputs.machine import Machine
from dopafed_common.privacy.masks import Masker
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import (
    Cancel,
    Finish,
    Introduction,
    PoolHeld,
    PoolPart,
    Refusal,
    Refused,
    Round,
    Share,
)

log = logging.getLogger(__name__)

_MAX_STUDY = 2**20
_BUSY_REPLY = 0.25
MIN_ROOM = 2**24
EXCLUSION_FAILED = (
    "An exclusion has failed, and this node releases nothing until the same `dopafed node exclude` succeeds. If those "
    "patients were excluded in another way, run `dopafed node ledger --exclusions-confirmed`."
)


class Mode(NamedTuple):
    """How a hospital's node works. Only a simulation has another way."""

    start_work: Callable[[NodeHome, Machine, Progress, Callable[[], bool]], Work]
    """It makes the node's worker. Its last argument tells whether every server has gone."""
    busy_window: Callable[[], AbstractContextManager[None]]
    """The window for a request that arrives while a study is being prepared."""
    prices_offers: bool


def _shared_worker(home: NodeHome, machine: Machine, progress: Progress, _: Callable[[], bool]) -> Work:
    return Worker(home, machine, progress, lambda _: Unpaced())


DEPLOYED = Mode(WorkerProcess, lambda: padded_to(_BUSY_REPLY), prices_offers=True)
SIMULATED = Mode(_shared_worker, nullcontext, prices_offers=False)
"""It shares the loaded libraries, approves at once and does not hide its timing. Its server has all the data anyway."""


class _Pricing(NamedTuple):
    spending: object
    """The datasets' versions and spending against which an undecided study was priced."""
    is_over_the_cap: bool


class Participant:
    """One hospital's side of the protocol. Each public method but `window` and `close` serves one kind of request."""

    def __init__(
        self, home: NodeHome, work: Work, on_request: Callable[[Study], None] | None = None, mode: Mode = DEPLOYED
    ) -> None:
        """Open the ledger. `on_request` is called with each study that is newly proposed."""
        self._mode = mode
        self._preparing: set[str] = set()
        """The studies that the worker may be getting ready for."""
        self.troubles = Troubles()
        self.server = home.folder.name
        """The name of the folder of the server whose request this is."""
        self._home = home
        self._work = work
        self._on_request = on_request
        self._ledger = home.ledger()
        self._ledger.head()  # An altered ledger is found at the start, and not at the first request.
        self._secrets: dict[str, bytes] = {}
        self._priced: dict[str, _Pricing] = {}
        with suppress(Refused):  # The node starts all the same, and is ready once the ledger is fixed.
            self._require_recording()

    def window(self) -> AbstractContextManager[None]:
        """Return the window for a whole request. While a study is prepared, a quick reply would show when that ends."""
        if self._preparing:
            self._preparing = {digest for digest in self._preparing if not self._ledger.accounts()[digest].closed}
        return self._mode.busy_window() if self._preparing else nullcontext()

    def introduce(self) -> Introduction:
        """Return the hospital's name."""
        return Introduction(hospital=self._home.membership.hospital)

    def offer(self, document: bytes) -> SignedKey:
        """Return the signed agreement key if the hospital is ready for a study, or refuse. This costs no privacy."""
        with from_server():
            if len(document) > _MAX_STUDY:
                raise UserError("The study is too long.")
            study = Study.read(document)
        self._name_in(study)
        self._require_own(study.digest)
        is_new = self._home.keep_proposal(study, self.server)
        self._home.keep_proposer(study.digest, self.server)
        if self._home.is_withdrawn(study.digest):
            raise Refused(Refusal.CLOSED)
        if study.digest in self._ledger.declined():
            raise Refused(Refusal.DECLINED)
        if study.digest not in self._ledger.accounts():
            if is_new:
                log.info("The study %s is proposed. Read it with `dopafed node review`.", study.terms.name)
                if self._on_request:
                    self._on_request(study)
            raise Refused(self._why_undecided(study.digest))
        self._ledger.open_account(study.digest)
        self._require_room()
        self._require_exclusions()
        self._require_recording()
        try:
            own_key = self._open(study)
        except DopafedError as error:
            self.troubles.report(study.digest, str(error))
            raise Refused(Refusal.LOCAL_FAULT) from None
        self.troubles.end(study.digest, f"This node is now ready for {study.terms.name}.")
        return own_key

    def take_pool(self, header: str, content: bytes) -> PoolHeld:
        """Keep some of an approved study's public images."""
        with from_server():
            part = PoolPart.checked(header, "The public images")
        self._require_own(part.digest)
        self._ledger.open_account(part.digest)
        pool = PoolFolder.of(self._home, self._home.proposal(part.digest))
        with from_server():
            return PoolHeld(images=pool.add(part.first, part.sizes, content))

    def answer(self, header: str, query: bytes) -> bytes:
        """Return the masked sum for the `Round` in `header`, or refuse."""
        with from_server():
            request = Round.checked(header, "The round")
        self._require_own(request.digest)
        self._ledger.open_account(request.digest)
        self._require_room()
        self._require_exclusions()
        try:
            return self._work.do(Job.ANSWER, header, query)
        except DopafedError:
            self._require_recording()  # This is too slow to ask before every round.
            raise

    def share(self, header: str) -> Share:
        """Return how many hospitals shared the noise in the round that has just been answered."""
        return Share(trusted=self._ledger.accounts()[Round.checked(header, "The round").digest].last_trusted)

    def finish(self, header: str, weights: bytes) -> bytes:
        """Keep the finished model and student, and close the study."""
        with from_server():
            request = Finish.checked(header, "The result")
        self._require_own(request.digest)
        if request.digest not in self._ledger.accounts():
            raise Refused(Refusal.NOT_APPROVED)
        with suppress(Refused):  # The model is worth keeping even if the ledger takes no entry.
            self._require_recording()
        finishing = Finishing(hospital=self._name_in(self._home.proposal(request.digest)), request=request)
        self._work.do(Job.FINISH, finishing.model_dump_json(), weights)
        self._end(request.digest, "finished")
        return b""

    def cancel(self, header: str) -> bytes:
        """Close a study that its researcher has withdrawn, so that it cannot be approved again either."""
        with from_server():
            digest = Cancel.checked(header, "The withdrawal").digest
        self._require_own(digest)
        self._home.mark_withdrawn(digest)  # An approval looks for this after its entry, so one of the two closes it.
        account = self._ledger.accounts().get(digest)
        if account and not account.closed:
            self._require_recording()
            self._end(digest, "cancelled")
            log.info("The researcher has withdrawn the study %s, so it is closed.", account.approval.study)
        return b""

    def close(self) -> None:
        """Stop the worker, and close the ledger."""
        self._work.close()
        self._ledger.close()

    def _end(self, digest: str, reason: Literal["finished", "cancelled"]) -> None:
        """Close an approved study, and remove what only it needed."""
        if not self._ledger.accounts()[digest].closed:
            self._ledger.record(Closing(digest=digest, reason=reason))
        self._secrets.pop(digest, None)
        shutil.rmtree(self._home.pool_folder(digest), ignore_errors=True)
        with suppress(DopafedError, OSError):  # The next start of the node tries again.
            self._work.do(Job.PURGE)

    def _name_in(self, study: Study) -> str:
        """Return the hospital's name in a study. Each server has its own, so it is found by the identity key."""
        own = public_identity(self._home.identity)
        for name, key in study.terms.hospitals.items():
            if key == own:
                return name
        raise Refused(Refusal.NOT_LISTED)

    def _require_own(self, digest: str) -> None:
        """Refuse a study that another server offered first. Only that one may spend its rounds, or close it."""
        if self._home.proposer(digest) not in (None, self.server):
            raise Refused(Refusal.NOT_LISTED)

    def _why_undecided(self, digest: str) -> Refusal:
        """Return the refusal for a study that the operator has neither approved nor declined."""
        # By having studies priced during a preparation, a server could make that overrun its window.
        if self._mode.prices_offers and not self._preparing:
            self._price(digest)
        if digest in self._priced and self._priced[digest].is_over_the_cap:
            return Refusal.OVER_THE_CAP
        return Refusal.NOT_APPROVED if self._home.is_read(digest) else Refusal.UNREAD

    def _price(self, digest: str) -> None:
        """Price a study, unless no version or spending is new since the last time. It takes seconds, which show."""
        caps = self._ledger.caps()
        spending = [(caps.version_of(name), caps.own_spending(name)) for name in caps.datasets]
        if digest in self._priced and self._priced[digest].spending == spending:
            return
        self._priced = {one: self._priced[one] for one in self._home.proposal_digests() if one in self._priced}
        self._priced[digest] = _Pricing(spending, is_over_the_cap=False)
        try:
            self._work.do(Job.PRICE, digest)
        except Refused:
            self._priced[digest] = _Pricing(spending, is_over_the_cap=True)
        except DopafedError:  # The review says what is wrong with the study.
            pass

    def _open(self, study: Study) -> SignedKey:
        secret = self._secret(study.digest)
        own_key = SignedKey.sign(self._name_in(study), self._home.identity, Masker(secret).public_key, study)
        try:
            self._work.do(Job.OPEN, Opening(digest=study.digest, own_key=own_key).model_dump_json(), secret)
        except Refused as refused:
            if refused.refusal is Refusal.PREPARING:
                self._preparing.add(study.digest)
            raise
        self._preparing.discard(study.digest)
        return own_key

    def _secret(self, digest: str) -> bytes:
        """Return the secret of a study's agreement key. It is only in memory, so a restart makes a new one."""
        return self._secrets.setdefault(digest, Masker.new_secret())

    def _require_recording(self) -> None:
        """Refuse unless the ledger takes entries. A round that an earlier fault cut short is recorded now."""
        try:
            self._ledger.require_writable()
            self._ledger.record_failure()
        except (UserError, OSError) as error:
            self.troubles.report("ledger", f"This node releases nothing until its ledger is fixed. {error}")
            raise Refused(Refusal.LOCAL_FAULT) from None
        self.troubles.end("ledger", "The ledger can be written again.")

    def _require_exclusions(self) -> None:
        """Refuse while an exclusion that was begun has not been recorded."""
        if self._home.failed_exclusions():
            self.troubles.report("exclusion", EXCLUSION_FAILED)
            raise Refused(Refusal.LOCAL_FAULT)
        self.troubles.end("exclusion", "The exclusion that had failed is settled.")

    def _require_room(self) -> None:
        """Refuse if the disk is full. A release that cannot be recorded is not sent, so it would lose a round."""
        if shutil.disk_usage(self._home.folder).free < MIN_ROOM:
            words = f"The disk of {self._home.folder} is full. This node releases nothing until there is room."
            self.troubles.report("disk", words, logging.WARNING)
            raise Refused(Refusal.LOCAL_FAULT)
        self.troubles.end("disk", "The disk has room again.")
