"""A study's last message to each hospital: its model and outcome, or the news that it has been withdrawn."""

import logging
import time
from collections.abc import Callable, Collection
from pathlib import Path

from flwr.app import Message, RecordDict

from dopafed_common.errors import UserError
from dopafed_common.reports.folder import MODEL, STUDENT, VOTES, read_classifiers, read_products, read_result
from dopafed_common.reports.result import Outcome
from dopafed_common.wire.messages import CANCEL, FINISH, Cancel, Finish, Refusal, pack
from dopafed_server.rounds.requests import Request, Requests

log = logging.getLogger(__name__)

_ALLOWED = 300.0
_RETRY_INTERVAL = 60.0
_NOT_IN_THE_STUDY = Refusal.NOT_APPROVED, Refusal.NOT_LISTED


class HandOver:
    """Sends one message to hospitals until each has taken it. `on_told` is called with the name of each that has."""

    def __init__(self, kind: str, content: RecordDict, requests: Requests, on_told: Callable[[str], None]) -> None:
        self._kind = kind
        self._content = content
        self._requests = requests
        self._on_told = on_told
        self._open: dict[str, Request] = {}
        self._told: set[str] = set()
        self._next_try: dict[int, float] = {}

    @classmethod
    def of_result(cls, folder: Path, requests: Requests, on_told: Callable[[str], None]) -> "HandOver":
        """Hand over a finished run's model, student and outcome."""
        result, classifiers = read_result(folder), read_classifiers(folder)
        try:
            read_products(folder, [VOTES])
        except UserError as error:
            log.warning("%s The student does not need it.", error)
        model, student = classifiers.get(MODEL, b""), classifiers.get(STUDENT, b"")
        kept = {key: getattr(result, key) for key in Outcome.model_fields}
        outcome = Outcome.model_validate(kept | {"student": result.student if student else None})
        header = Finish(digest=result.digest, outcome=outcome, student_size=len(student) or None)
        return cls(FINISH, pack(header, model + student), requests, on_told)

    @classmethod
    def of_withdrawal(cls, digest: str, requests: Requests, on_told: Callable[[str], None]) -> "HandOver":
        """Tell hospitals that a study will not go on."""
        return cls(CANCEL, pack(Cancel(digest=digest)), requests, on_told)

    def step(self, names: Collection[str], allowed: float = _ALLOWED) -> None:
        """Take the replies that have been collected, and send to those of the hospitals that are connected."""
        for name, request in list(self._open.items()):
            if request.reply:
                del self._open[name]
                self._next_try[request.node] = time.monotonic() + _RETRY_INTERVAL
                if request.reply.has_content() or request.reply.error.code in _NOT_IN_THE_STUDY:
                    self._told.add(name)
                    self._on_told(name)
        for node, name in self._requests.connected().items():
            is_due = name not in self._open and name not in self._told
            if name in names and is_due and time.monotonic() >= self._next_try.get(node, 0):
                self._open[name] = self._requests.send(Message(self._content, node, self._kind), allowed)

    def to_connected(self, names: Collection[str], timeout: float) -> list[str]:
        """Tell the hospitals that are connected, and return all who are left. One that is overdue is not waited for."""

        def is_over() -> bool:
            self.step(names, min(timeout, _ALLOWED))
            overdue = {node for node, silence in self._requests.silences().items() if silence.is_overdue}
            return all(request.node in overdue for request in self._open.values())

        self._requests.wait(is_over)
        return [name for name in names if name not in self._told]
