"""What keeps a running node from working, and whose fault it is.

A node is asked several times a second whether it is ready, and its log says only once why it is not. `node status`
shows the same troubles, and the state of each connection.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dopafed_common.errors import UserError
from dopafed_common.wire.messages import Refusal, Refused

log = logging.getLogger(__name__)


class Troubles:
    """The faults that last. Each is logged when it begins, when its cause changes, and when it ends."""

    def __init__(self) -> None:
        self.current: dict[str, str] = {}
        """The words of each trouble, by its subject."""

    def report(self, subject: str, words: str, level: int = logging.ERROR, *, traceback: bool = False) -> None:
        """Note a trouble, and log it unless its subject already has the same words."""
        if self.current.get(subject) != words:
            self.current[subject] = words
            log.log(level, "%s", words, exc_info=traceback)

    def end(self, subject: str, words: str | None = None) -> None:
        """Forget a subject's trouble, and log `words` if there was one."""
        if self.current.pop(subject, None) and words:
            log.info("%s", words)


class Activity(NamedTuple):
    """Whether the server waits for the node, or the node for the server."""

    is_answering: bool
    since: float
    """In seconds of Unix time."""


class Line:
    """The state of a running node's connection to one server."""

    def __init__(self) -> None:
        self.trouble: str | None = "it has not dialled yet"
        """Why there is no connection, or None while there is one."""
        self.is_fault = False
        """Whether the trouble is more than a server that does not answer."""
        self._since = time.monotonic()
        self.activity = Activity(is_answering=False, since=time.time())

    def note(self, *, is_answering: bool) -> None:
        """Note that a request of the server has arrived, or has been answered."""
        self.activity = Activity(is_answering, time.time())

    def up(self) -> None:
        """Note that the server has accepted the connection."""
        self.trouble, self.is_fault = None, False
        self.note(is_answering=False)

    def down(self, trouble: str, *, is_fault: bool) -> None:
        """Note that there is no connection, and why."""
        if self.trouble is None:
            self._since = time.monotonic()
        self.trouble, self.is_fault = trouble, is_fault

    def down_for(self) -> float:
        """Return for how many seconds there has been no connection."""
        return 0.0 if self.trouble is None else time.monotonic() - self._since


@contextmanager
def from_server() -> Iterator[None]:
    """Refuse the request as malformed if the block raises UserError, since that mistake is the server's."""
    try:
        yield
    except UserError as error:
        log.warning("Refused a request from the server. %s", error)
        raise Refused(Refusal.MALFORMED) from None
