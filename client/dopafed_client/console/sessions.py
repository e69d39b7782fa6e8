"""Who may log in to the console, and who is logged in.

Passwords are stored as Argon2id hashes. Sessions are only in memory, so stopping the console logs everyone out.

No name is ever locked, since anyone could then lock a user out. Instead, passwords are checked one at a time with a
pause after each wrong one, and a password must be strong enough to outlast guesses at that rate.
"""

import logging
import secrets
import threading
import time
import unicodedata
from dataclasses import dataclass, field
from typing import Literal

from cryptography.exceptions import InvalidKey
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from filelock import FileLock

from dopafed_client.home.folder import NodeHome
from dopafed_common.data.text import composed
from dopafed_common.errors import UserError
from dopafed_common.schema import Document, Text
from dopafed_common.storage import read_document, write_whole

log = logging.getLogger(__name__)

_MIN_PASSWORD_LENGTH = 12
# The pause after a wrong password allows about 3e7 guesses in a year.
_MIN_GUESSES = 10**10
# zxcvbn takes no more characters than this. The hash covers them all.
_MAX_ESTIMATED_LENGTH = 72
_MAX_IDLE, _MAX_SESSION = 30 * 60, 12 * 3600
_PAUSE_AFTER_FAILURE = 1.0


class Passwords(Document):
    """The file of the console's users."""

    format: Literal[1] = 1
    hashes: dict[Text, str]
    """By name, in the PHC form of Argon2id."""


class Users:
    """The people who may log in. Only someone with a shell on the node's machine can add or remove one."""

    def __init__(self, home: NodeHome) -> None:
        self._home = home
        self._path = home.folder / "console-users.json"
        self._changing = FileLock(home.folder / "console-users.lock")

    def hashes(self) -> dict[str, str]:
        """Return each user's password hash, by their name."""
        fix = "Remove that file, and add the users again."
        return read_document(Passwords, self._path, fix).hashes if self._path.exists() else {}

    def add(self, name: str, password: str) -> str:
        """Add a user, or set their password. Return the name as it is stored."""
        new_hash = self._new_hash(name, password)
        with self._changing:
            name = self.stored_name(name) or " ".join(composed(name).split())
            self._write(self.hashes() | {name: new_hash})
        return name

    def change_password(self, name: str, old_hash: str, password: str) -> str:
        """Replace the password that has `old_hash`, and return the new hash."""
        new_hash = self._new_hash(name, password)
        with self._changing:
            hashes = self.hashes()
            if hashes.get(name) != old_hash:  # A user who was removed a moment ago must not come back.
                raise UserError("Hospital IT has changed your login in the meantime. Log in again.")
            self._write(hashes | {name: new_hash})
        return new_hash

    def remove(self, name: str) -> str:
        """Remove a user, and return their name as it was stored."""
        with self._changing:
            stored = self.stored_name(name)
            if stored is None:
                raise UserError(f"The console has no user {name!r}. It has: {', '.join(self.hashes()) or 'nobody'}.")
            self._write({other: hashed for other, hashed in self.hashes().items() if other != stored})
        return stored

    def verified(self, name: str, password: str) -> tuple[str, str] | None:
        """Return the stored name and the password's hash, or None if the name or the password is wrong."""
        stored = self.stored_name(name) or ""
        hashed = self.hashes().get(stored)
        if hashed is None:
            _hashed(password)  # An unknown name takes as long as a wrong password.
            return None
        try:
            Argon2id.verify_phc_encoded(_encoded(password), hashed)
        except InvalidKey:
            return None
        return stored, hashed

    def stored_name(self, name: str) -> str | None:
        """Return the user's name as it is stored, whatever its case and spacing here."""
        plain = _plain(name)
        return next((stored for stored in self.hashes() if _plain(stored) == plain), None)

    def weakness(self, name: str, password: str) -> str | None:
        """Say why this user may not have this password, or return None if they may."""
        from zxcvbn import zxcvbn  # It builds its dictionaries when it is imported.

        password = _normalised(password)
        if len(password) < _MIN_PASSWORD_LENGTH:
            return f"The password should have at least {_MIN_PASSWORD_LENGTH} characters."
        known_words = ["dopafed", self._home.membership.hospital, name, *name.split()]
        estimate = zxcvbn(password[:_MAX_ESTIMATED_LENGTH], known_words)
        if estimate["guesses"] < _MIN_GUESSES:
            return "The password is too easy to guess. Use four or more unrelated words, or a password manager."
        return None

    def _new_hash(self, name: str, password: str) -> str:
        weakness = self.weakness(name, password)
        if weakness:
            raise UserError(weakness)
        return _hashed(password)

    def _write(self, hashes: dict[str, str]) -> None:
        write_whole(self._path, Passwords.checked({"hashes": hashes}, "The name").encoded(), private=True)


def _plain(name: str) -> str:
    return " ".join(composed(name).casefold().split())


def _hashed(password: str) -> str:
    # The second recommendation of RFC 9106.
    function = Argon2id(salt=secrets.token_bytes(16), length=32, iterations=3, lanes=4, memory_cost=2**16)
    return function.derive_phc_encoded(_encoded(password))


def _normalised(password: str) -> str:
    """Make one password of the several ways in which keyboards encode an accented letter."""
    return unicodedata.normalize("NFKC", password)


def _encoded(password: str) -> bytes:
    return _normalised(password).encode(errors="surrogatepass")


@dataclass
class Session:
    """One user's login."""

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
    """The open sessions, at most one for each user."""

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
        """Return the session that has this cookie, or None.

        A session ends when it is idle or old, and when its user is removed or gets a new password.
        """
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
        """End a session."""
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
        # What was typed as an unknown name may be a password.
        log.warning("%s failed for %s.", action, repr(user) if user else "an unknown name")
        time.sleep(_PAUSE_AFTER_FAILURE)
