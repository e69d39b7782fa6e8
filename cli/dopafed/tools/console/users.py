"""Who may log in to the console. Only someone with a shell on the node's machine can change that."""

import secrets
import unicodedata
from contextlib import suppress
from typing import Literal

from cryptography.exceptions import InvalidKey
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from filelock import FileLock

from dopafed_client.home.folder import NodeHome
from dopafed_common.data.text import composed
from dopafed_common.errors import UserError
from dopafed_common.schema import Document, Text
from dopafed_common.storage import read_document, write_whole

_SHORTEST_PASSWORD = 12


class Passwords(Document):
    format: Literal[1] = 1
    hashes: dict[Text, str]
    """By name, in the PHC form of Argon2id."""


class Users:
    def __init__(self, home: NodeHome) -> None:
        self._path = home.folder / "console-users.json"
        self._changing = FileLock(home.folder / "console-users.lock")

    def hashes(self) -> dict[str, str]:
        mend = "Remove that file, and add the users again."
        return read_document(Passwords, self._path, mend).hashes if self._path.exists() else {}

    def add(self, name: str, password: str) -> str:
        """Or change their password. Returns the name as it is kept."""
        if len(password) < _SHORTEST_PASSWORD:
            raise UserError(f"The password should have at least {_SHORTEST_PASSWORD} characters.")
        with self._changing:
            name = self._kept(name) or " ".join(composed(name).split())
            self._write(self.hashes() | {name: _hashed(password)})
        return name

    def remove(self, name: str) -> str:
        with self._changing:
            if (kept := self._kept(name)) is None:
                raise UserError(f"The console has no user {name!r}. It has: {', '.join(self.hashes()) or 'nobody'}.")
            self._write({other: hashed for other, hashed in self.hashes().items() if other != kept})
        return kept

    def verified(self, name: str, password: str) -> tuple[str, str] | None:
        """The name as it is kept, and the password's hash."""
        if (kept := self._kept(name)) is None:
            _hashed(password)  # An unknown name takes as long as a wrong password.
            return None
        with suppress(InvalidKey):
            Argon2id.verify_phc_encoded(_encoded(password), hashed := self.hashes()[kept])
            return kept, hashed
        return None

    def _kept(self, name: str) -> str | None:
        return next((kept for kept in self.hashes() if plain(kept) == plain(name)), None)

    def _write(self, hashes: dict[str, str]) -> None:
        write_whole(self._path, Passwords.checked({"hashes": hashes}, "The name").encoded(), private=True)


def plain(name: str) -> str:
    return " ".join(composed(name).casefold().split())


def _hashed(password: str) -> str:
    # The second recommendation of RFC 9106.
    function = Argon2id(salt=secrets.token_bytes(16), length=32, iterations=3, lanes=4, memory_cost=2**16)
    return function.derive_phc_encoded(_encoded(password))


def _encoded(password: str) -> bytes:
    return unicodedata.normalize("NFKC", password).encode(errors="surrogatepass")
