"""Telling the server which hospitals this node trusts, so that the researcher can see which cards are missing."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import grpc

from dopafed_client.home.folder import NodeFolder
from dopafed_common.errors import UserError
from dopafed_common.identity.cards import HeldCards
from dopafed_common.wire.frames import CARDS, PROTOCOL, SERVICE

_INTERVAL, _PATIENCE = 2.0, 20.0


@contextmanager
def telling_cards(home: NodeFolder, channel: grpc.Channel) -> Iterator[None]:
    """Tell the server at once, and again after each change. No round depends on it."""
    stop, call = threading.Event(), channel.unary_unary(f"/{SERVICE}/{CARDS}")

    def keep_up() -> None:
        told = None
        # The session reports a damaged ledger. gRPC raises ValueError once the channel is closed.
        with suppress(UserError, OSError, ValueError), closing(home.ledger()) as ledger:
            while not stop.is_set():
                if (held := HeldCards.of(ledger.trusted().values())) != told:
                    with suppress(grpc.RpcError):
                        call(held.encoded(), timeout=_PATIENCE, metadata=[PROTOCOL])
                        told = held
                stop.wait(_INTERVAL)

    threading.Thread(target=keep_up, daemon=True).start()
    try:
        yield
    finally:
        stop.set()
