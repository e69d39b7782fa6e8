"""How a running node's connection to the server stands."""

import re
import time

import grpc

from dopafed_client.home.credentials import reason

_PROXY_REFUSES = re.compile(r"proxy returned response code 4\d\d", re.IGNORECASE)


class Line:
    def __init__(self) -> None:
        self.trouble: str | None = "it has not dialled yet"
        """None while it is connected."""
        self.is_fault = False
        """Whether the trouble is more than a server that does not answer."""
        self._since = time.monotonic()

    def up(self) -> None:
        self.trouble, self.is_fault = None, False

    def down(self, trouble: str, *, is_fault: bool) -> None:
        if self.trouble is None:
            self._since = time.monotonic()
        self.trouble, self.is_fault = trouble, is_fault

    def down_for(self) -> float:
        return 0.0 if self.trouble is None else time.monotonic() - self._since


def is_no_answer(error: grpc.RpcError) -> bool:
    """As from a server that is not running. A firewall that drops the connection looks the same."""
    words = reason(error)
    is_silent = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
    return is_silent and not words.startswith("TLS failed") and not _PROXY_REFUSES.search(words)
