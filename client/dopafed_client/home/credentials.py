"""The one outbound connection: mutual TLS that trusts only the server's own authority."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

import grpc
from cryptography import x509

from dopafed_client.home.proxy import route_to
from dopafed_common.identity.loading import holder_name, load_certificate, load_tls_key, require_pair
from dopafed_common.storage import StoredFileError
from dopafed_common.wire.frames import CHANNEL_OPTIONS, PROTOCOL, SERVICE

_MAX_CALL = 30
REJOIN = "Ask the researcher for a new invitation, and give it to `dopafed node join`."


@dataclass(frozen=True)
class Origin:
    """Whose credentials these are and where they were read, for the message about damaged ones."""

    hospital: str | None = None
    file: str = "the credentials"
    key: str = "The key"
    mend: str = REJOIN


@dataclass(frozen=True)
class Credentials:
    """An invitation's, or a hospital's own."""

    address: str
    authority: str
    certificate: str
    key: bytes
    origin: Origin = field(default=Origin(), compare=False)

    def dial(self) -> grpc.Channel:
        credentials = grpc.ssl_channel_credentials(self.authority.encode(), self.key, self.certificate.encode())
        target, route = route_to(self.address)
        options = [
            *CHANNEL_OPTIONS,
            *route,
            # Each attempt makes a new channel, which must not inherit the last one's wait before reconnecting.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_reconnect_backoff_ms", 2_000),
        ]
        return grpc.secure_channel(f"dns:///{target}", credentials, options)

    def call(self, method: str, request: bytes, patience: float, *, wait: bool = False) -> bytes:
        with self.dial() as channel:
            method_call = channel.unary_unary(f"/{SERVICE}/{method}")
            if wait:  # Apart from the call, whose error then has the cause and not just the deadline.
                with suppress(grpc.FutureTimeoutError):
                    grpc.channel_ready_future(channel).result(patience)
            return method_call(request, timeout=min(patience, _MAX_CALL), metadata=[PROTOCOL])

    def require_sound(self) -> x509.Certificate:
        """The certificate, or an error that says why no server would take it at any time."""
        origin, mend = self.origin, self.origin.mend
        authority = load_certificate(self.authority, None, f"The authority's certificate in {origin.file}", mend)
        own = load_certificate(self.certificate, authority, f"The certificate in {origin.file}", mend)
        require_pair(load_tls_key(self.key, origin.key, mend), own, origin.key, mend)
        if origin.hospital not in (None, holder_name(own)):
            raise StoredFileError(f"The hospital's name in {origin.file} is not the one in its certificate. {mend}")
        return own

    def out_of_date(self) -> str | None:
        """What this machine's clock has against the certificate. The clock may be the one that is wrong."""
        own, now = self.require_sound(), datetime.now(UTC)
        if own.not_valid_before_utc <= now <= own.not_valid_after_utc:
            return None
        if now > own.not_valid_after_utc:
            dates = f"expired on {own.not_valid_after_utc:%Y-%m-%d}"
        else:
            dates = f"is valid only from {own.not_valid_before_utc:%Y-%m-%d %H:%M} UTC"
        return (
            f"The certificate {dates}, and this machine's clock says that today is {now:%Y-%m-%d}. If that is wrong, "
            "set the clock. Otherwise ask the researcher for a new invitation, and give it to `dopafed node join`."
        )

    def flaw(self) -> str | None:
        """Why no server would take these now. A failed TLS handshake does not say."""
        try:
            return self.out_of_date()
        except StoredFileError as error:
            return str(error)


def is_refusal(error: grpc.RpcError) -> bool:
    """Whether the server refuses the certificate for good."""
    return error.code() == grpc.StatusCode.PERMISSION_DENIED


def reason(error: grpc.RpcError) -> str:
    """The words of a failed call. They may be the server's, so they are made safe to print."""
    details = error.details() or error.code().name
    words = "".join(letter if letter.isprintable() else " " for letter in details[:400])
    if any(sign in details for sign in ("SSL_ERROR_SSL", "Hostname Verification", "Peer name")):
        return (
            "TLS failed: the invitation does not vouch for whoever answers there, or they refuse this certificate. "
            f"Check the address and both machines' clocks, and exempt the address from any TLS inspection. {words}"
        )
    return words
