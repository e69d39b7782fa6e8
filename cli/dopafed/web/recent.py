"""The page's recent uploads with their answers. They stay in memory for a while, so that a page can be loaded again."""

import asyncio
import secrets
from dataclasses import dataclass, field

from dopafed.web.answers import Reply
from dopafed.web.exams import Upload

KEPT_MINUTES = 30
_MAX_BYTES, _MAX_COUNT = 2**29, 200


@dataclass
class Submission:
    name: str = ""
    upload: Upload = field(default_factory=lambda: Upload({}))
    replies: dict[int | None, tuple[int, Reply]] = field(default_factory=dict)
    """By the series that was chosen, the HTTP status and the reply."""

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        size = sum(map(len, self.upload.contents.values()))
        for _, reply in self.replies.values():
            size += sum(len(frame.png) for frame in reply.frames) + len(reply.answer.get("mask", {}).get("base64", ""))
        return size


class Recent:
    """Only the thread of the event loop may use it."""

    def __init__(self) -> None:
        self._by_token: dict[str, Submission] = {}

    def keep(self, submission: Submission) -> str:
        """Return the token by which it is found. The oldest submissions make room for it."""
        token = secrets.token_urlsafe()
        self._by_token[token] = submission
        asyncio.get_running_loop().call_later(60 * KEPT_MINUTES, self.forget, token)
        while len(self._by_token) > 1 and self._is_full():
            self.forget(next(iter(self._by_token)))
        return token

    def get(self, token: str) -> Submission | None:
        return self._by_token.get(token)

    def forget(self, token: str) -> None:
        self._by_token.pop(token, None)

    def _is_full(self) -> bool:
        return len(self._by_token) > _MAX_COUNT or sum(one.size for one in self._by_token.values()) > _MAX_BYTES
