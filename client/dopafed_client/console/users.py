"""Who may log in to the console. Only someone with a shell on the node's machine can add or remove a user."""

import secrets
import unicodedata
from typing import Literal

from cryptography.exceptions import InvalidKey
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from filelock import FileLock

from dopafed_client.home.folder import NodeHome
from dopafed_common.data.text import composed
from dopafed_common.errors import UserError
from dopafed_common.schema import Document, Text
from dopafed_common.storage import read_document, write_whole

_MIN_PASSWORD_LENGTH = 12
# The pause after a wrong password allows about 3e7 guesses in a year.
_MIN_GUESSES = 10**10
# zxcvbn takes no more characters than this. The hash covers them all.
_MAX_ESTIMATED_LENGTH = 72


class Passwords(Document):
    format: Literal[1] = 1
    hashes: dict[Text, str]
    """By name, in the PHC form of Argon2id."""


class Users:
    def __init__(self, home: NodeHome) -> None:
        self._home = home
        self._path = home.folder / "console-users.json"
        self._changing = FileLock(home.folder / "console-users.lock")

    def hashes(self) -> dict[str, str]:
        fix = "Remove that file, and add the users again."
        return read_document(Passwords, self._path, fix).hashes if self._path.exists() else {}

    def add(self, name: str, password: str) -> str:
        """Add a user, or set their password. Return the name as it is stored."""
        self._require_strong(name, password)
        with self._changing:
            name = self.stored_name(name) or " ".join(composed(name).split())
            self._write(self.hashes() | {name: _hashed(password)})
        return name

    def change_password(self, name: str, old_hash: str, password: str) -> str:
        """Replace the password that has `old_hash`, and return the new hash."""
        self._require_strong(name, password)
        new_hash = _hashed(password)
        with self._changing:
            hashes = self.hashes()
            if hashes.get(name) != old_hash:  # A user who was removed a moment ago must not come back.
                raise UserError("Hospital IT has changed your login in the meantime. Log in again.")
            self._write(hashes | {name: new_hash})
        return new_hash

    def remove(self, name: str) -> str:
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
        wanted = _plain(name)
        return next((stored for stored in self.hashes() if _plain(stored) == wanted), None)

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

    def _require_strong(self, name: str, password: str) -> None:
        weakness = self.weakness(name, password)
        if weakness:
            raise UserError(weakness)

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
