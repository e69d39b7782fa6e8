"""Telling the server's mistakes from this node's own."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from dopafed_common.errors import UserError
from dopafed_common.wire.messages import Refusal, Refused

log = logging.getLogger(__name__)


@contextmanager
def from_server() -> Iterator[None]:
    """A mistake in here is the server's, not ours."""
    try:
        yield
    except UserError as error:
        log.warning("Refused a request from the server. %s", error)
        raise Refused(Refusal.MALFORMED) from None
