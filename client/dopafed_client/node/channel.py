"""The one outbound connection: mutual TLS that trusts only the server's own authority."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from dopafed_client.node.proxy import proxy_for
from dopafed_common.wire.frames import CHANNEL_OPTIONS, PROTOCOL, SERVICE

_LONGEST_CALL = 30
REJOIN = "Ask the researcher for a new invitation, and give it to `dopafed node join`."


@dataclass(frozen=True)
class Credentials:
    """An invitation's, or a hospital's own."""

    address: str
    authority: str
    certificate: str
    key: bytes

    def dial(self) -> grpc.Channel:
        credentials = grpc.ssl_channel_credentials(self.authority.encode(), self.key, self.certificate.encode())
        proxy = proxy_for(self.address)
        options = [
            *CHANNEL_OPTIONS,
            ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0),
            # Each attempt makes a new channel, which must not inherit the last one's wait before reconnecting.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_reconnect_backoff_ms", 2_000),
        ]
        return grpc.secure_channel(f"dns:///{self.address}", credentials, options)

    def call(self, method: str, request: bytes, patience: float, *, wait: bool = False) -> bytes:
        with self.dial() as channel:
            method_call = channel.unary_unary(f"/{SERVICE}/{method}")
            if wait:  # Apart from the call, whose error then has the cause and not just the deadline.
                with suppress(grpc.FutureTimeoutError):
                    grpc.channel_ready_future(channel).result(patience)
            return method_call(request, timeout=min(patience, _LONGEST_CALL), metadata=[PROTOCOL])

    def flaw(self) -> str | None:
        """Why no server would take these. A failed TLS handshake does not say."""
        try:
            authority, own = (
                x509.load_pem_x509_certificate(pem.encode()) for pem in (self.authority, self.certificate)
            )
            key = load_pem_private_key(self.key, None)
        except (ValueError, TypeError):
            return f"The certificate or its key is missing or damaged. {REJOIN}"
        try:
            own.verify_directly_issued_by(authority)
        except (ValueError, TypeError, InvalidSignature):
            return f"The certificate is from another server's authority. {REJOIN}"
        if own.public_key() != key.public_key():
            return f"The certificate does not belong to the key. {REJOIN}"
        if datetime.now(UTC) > own.not_valid_after_utc:
            return f"The certificate expired on {own.not_valid_after_utc:%Y-%m-%d}, by this machine's clock. {REJOIN}"
        if datetime.now(UTC) < own.not_valid_before_utc:
            return f"The certificate is valid from {own.not_valid_before_utc:%Y-%m-%d}. Set this machine's clock."
        return None


def reason(error: grpc.RpcError) -> str:
    """The words of a failed call. They may be the server's, so they are made safe to print."""
    details = error.details() or error.code().name
    words = "".join(letter if letter.isprintable() else " " for letter in details[:400])
    if any(sign in details for sign in ("SSL_ERROR_SSL", "Hostname Verification", "Peer name")):
        return (
            "TLS failed: the invitation does not vouch for whoever answers there, or they refuse this certificate. "
            f"Check the address and this machine's clock, and exempt the address from any TLS inspection. {words}"
        )
    return words
