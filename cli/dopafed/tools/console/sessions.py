"""Who is logged in. It is all in memory, so stopping the console logs everyone out."""

import logging
import secrets
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from dopafed.tools.console.jobs import Outcome
from dopafed.tools.console.users import Users, plain
from dopafed_common.errors import UserError

log = logging.getLogger(__name__)

_LONGEST_IDLE, _LONGEST_SESSION = 30 * 60, 12 * 3600
_MOST_FAILURES, _FAILURES_COUNT_FOR = 5, 300


@dataclass
class Session:
    user: str
    password_hash: str
    cookie: str = field(default_factory=secrets.token_urlsafe)
    form_token: str = field(default_factory=secrets.token_urlsafe)
    """Every form has it, and no other site can read it."""
    jobs: list[Future[Outcome]] = field(default_factory=list)
    since: float = field(default_factory=time.time)
    seen: float = field(default_factory=time.time)


class Sessions:
    def __init__(self, users: Users) -> None:
        self._users = users
        self._open: dict[str, Session] = {}
        self._failures: list[tuple[float, str]] = []
        self._logging_in = threading.Lock()

    def log_in(self, name: str, password: str) -> Session:
        with self._logging_in:
            now, asked = time.monotonic(), plain(name[:500])
            self._failures = [failure for failure in self._failures if failure[0] > now - _FAILURES_COUNT_FOR]
            if sum(who == asked for _, who in self._failures) >= _MOST_FAILURES:
                raise UserError("There have been too many wrong passwords for that name. Wait five minutes.")
            if (found := self._users.verified(name, password)) is None:
                self._failures.append((now, asked))
                log.warning("A login failed.")  # What was typed as the name may be a password.
                raise UserError("The name or the password is wrong.")
            session = Session(*found)
            self._open[session.cookie] = session
        log.info("%s logged in.", session.user)
        return session

    def find(self, cookie: str) -> Session | None:
        """A session also ends when its user is removed, or gets a new password."""
        now, hashes = time.time(), self._users.hashes()
        for session in list(self._open.values()):
            is_stale = now > min(session.seen + _LONGEST_IDLE, session.since + _LONGEST_SESSION)
            if is_stale or hashes.get(session.user) != session.password_hash:
                self.log_out(session)
        if found := self._open.get(cookie):
            found.seen = now
        return found

    def log_out(self, session: Session) -> None:
        self._open.pop(session.cookie, None)
