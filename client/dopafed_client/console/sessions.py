"""Who is logged in. It is all in memory, so stopping the console logs everyone out.

No name is ever locked, since anyone could then lock a user out. Instead, passwords are checked one at a time with a
pause after each wrong one, and a password must be strong enough to outlast guesses at that rate.
"""

import logging
import secrets
import threading
import time
from dataclasses import dataclass, field

from dopafed_client.console.users import Users
from dopafed_common.errors import UserError

log = logging.getLogger(__name__)

_MAX_IDLE, _MAX_SESSION = 30 * 60, 12 * 3600
_PAUSE_AFTER_FAILURE = 1.0


@dataclass
class Session:
    user: str
    password_hash: str
    has_weak_password: bool = False
    """An earlier release accepted the password. The user can do nothing until they have changed it."""
    cookie: str = field(default_factory=secrets.token_urlsafe)
    form_token: str = field(default_factory=secrets.token_urlsafe)
    """Every form has it, and no other site can read it."""
    since: float = field(default_factory=time.time)
    seen: float = field(default_factory=time.time)


class Sessions:
    def __init__(self, users: Users) -> None:
        self._users = users
        self._open: dict[str, Session] = {}
        self._checking = threading.Lock()

    def log_in(self, name: str, password: str) -> Session:
        """Open a session, and end the user's earlier one."""
        with self._checking:
            found = self._users.verified(name, password)
            if found is None:
                self._fail("A login", name)
                raise UserError("The name or the password is wrong.")
            user, password_hash = found
            is_weak = self._users.weakness(user, password) is not None
            session = self._start(Session(user, password_hash, is_weak))
        log.info("%r logged in.", user)
        return session

    def change_password(self, session: Session, current: str, new: str) -> Session:
        """Change the user's password, and return the session that replaces this one."""
        with self._checking:
            if self._users.verified(session.user, current) is None:
                self._fail("A change of password", session.user)
                raise UserError("The current password is wrong.")
            password_hash = self._users.change_password(session.user, session.password_hash, new)
            renewed = self._start(Session(session.user, password_hash))
        log.info("%r changed their password.", session.user)
        return renewed

    def find(self, cookie: str) -> Session | None:
        """A session also ends when its user is removed, or gets a new password."""
        now, hashes = time.time(), self._users.hashes()
        for session in list(self._open.values()):
            is_stale = now > min(session.seen + _MAX_IDLE, session.since + _MAX_SESSION)
            if is_stale or hashes.get(session.user) != session.password_hash:
                self.log_out(session)
        found = self._open.get(cookie)
        if found:
            found.seen = now
        return found

    def log_out(self, session: Session) -> None:
        self._open.pop(session.cookie, None)

    def _start(self, session: Session) -> Session:
        for earlier in list(self._open.values()):
            if earlier.user == session.user:
                self.log_out(earlier)
        self._open[session.cookie] = session
        return session

    def _fail(self, action: str, name: str) -> None:
        """Log a wrong password, and pause while the caller holds the lock."""
        user = self._users.stored_name(name)
        if user is None:  # What was typed as the name may be a password.
            log.warning("%s failed for an unknown name.", action)
        else:
            log.warning("%s failed for %r.", action, user)
        time.sleep(_PAUSE_AFTER_FAILURE)
