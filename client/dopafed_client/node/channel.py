"""The one outbound connection: mutual TLS that trusts only the server's own authority."""

import grpc

from dopafed_common.wire.address import is_loopback
from dopafed_common.wire.frames import CHANNEL_OPTIONS


def dial(address: str, authority: str, certificate: str, key: bytes) -> grpc.Channel:
    credentials = grpc.ssl_channel_credentials(authority.encode(), key, certificate.encode())
    options = [
        *CHANNEL_OPTIONS,
        ("grpc.enable_http_proxy", int(not is_loopback(address))),
        # Each attempt makes a new channel, which must not inherit the last one's wait before reconnecting.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.secure_channel(f"dns:///{address}", credentials, options)


def reason(error: grpc.RpcError) -> str:
    """The words of a failed call. They may be the server's, so they are made safe to print."""
    return "".join(letter if letter.isprintable() else " " for letter in (error.details() or error.code().name)[:400])
