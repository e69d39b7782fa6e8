"""The node's one outbound connection: mutual TLS that trusts only the server's own authority.

`Credentials` holds a certificate and its key, checks them, and dials the server, through a proxy if the environment
names one. gRPC's own proxy rules ignore the variables' upper-case forms, and it connects directly, without a word,
whenever it cannot read a proxy's URL or thinks that `no_proxy` applies. Those rules differ between its versions. So
they are turned off, and the proxy itself is the channel's target: such a channel may fail, but it has no way round.
"""

import base64
import ipaddress
import re
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import quote, unquote_to_bytes, urlsplit

import grpc
from cryptography import x509

from dopafed_common.errors import UserError
from dopafed_common.identity.certificates import (
    holder_name,
    ip_of,
    is_loopback,
    load_certificate,
    load_tls_key,
    require_pair,
    split_address,
)
from dopafed_common.storage import StoredFileError
from dopafed_common.wire.frames import CHANNEL_OPTIONS, PROTOCOL, SERVICE

_MAX_CALL_SECONDS = 30
_PROXY_REFUSES = re.compile(r"proxy returned response code 4\d\d", re.IGNORECASE)
REJOIN = "Ask the researcher for a new invitation, and give it to `dopafed node join`."
_PROXY_PRECEDENCE = ("grpc", "https", "http", "all")


@dataclass(frozen=True)
class Origin:
    """Whose credentials these are and where they were read, for the message about damaged ones."""

    hospital: str | None = None
    file: str = "the credentials"
    key: str = "The key"
    fix: str = REJOIN


@dataclass(frozen=True)
class Credentials:
    """The address of a server, and what proves who is calling: an invitation's certificate, or a hospital's."""

    address: str
    authority: str
    certificate: str
    key: bytes
    origin: Origin = field(default=Origin(), compare=False)

    def dial(self) -> grpc.Channel:
        """Open a channel to the server. The caller closes it."""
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

    def call(self, method: str, request: bytes, timeout: float, *, wait: bool = False) -> bytes:
        """Send one request and return the answer. With `wait`, first wait `timeout` seconds for the server."""
        with self.dial() as channel:
            method_call = channel.unary_unary(f"/{SERVICE}/{method}")
            if wait:  # Waiting inside the call would hide the cause of a failure behind its deadline.
                with suppress(grpc.FutureTimeoutError):
                    grpc.channel_ready_future(channel).result(timeout)
            return method_call(request, timeout=min(timeout, _MAX_CALL_SECONDS), metadata=[PROTOCOL])

    def require_sound(self) -> x509.Certificate:
        """Return the certificate. Raise StoredFileError if no server would take it at any time."""
        origin, fix = self.origin, self.origin.fix
        authority = load_certificate(self.authority, None, f"The authority's certificate in {origin.file}", fix)
        own = load_certificate(self.certificate, authority, f"The certificate in {origin.file}", fix)
        require_pair(load_tls_key(self.key, origin.key, fix), own, origin.key, fix)
        if origin.hospital not in (None, holder_name(own)):
            raise StoredFileError(f"The hospital's name in {origin.file} is not the one in its certificate. {fix}")
        return own

    def out_of_date(self) -> str | None:
        """Say why the certificate is not valid by this machine's clock, which may be wrong, or return None."""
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
        """Say why no server would take these credentials now, or return None. A failed handshake names no cause."""
        try:
            return self.out_of_date()
        except StoredFileError as error:
            return str(error)


def is_refusal(error: grpc.RpcError) -> bool:
    """Return whether the server refuses the certificate for good."""
    return error.code() == grpc.StatusCode.PERMISSION_DENIED


def is_no_answer(error: grpc.RpcError) -> bool:
    """Return whether a call failed as if no server is running. A firewall that drops the connection looks the same."""
    words = reason(error)
    is_silent = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
    return is_silent and not words.startswith("TLS failed") and not _PROXY_REFUSES.search(words)


def reason(error: grpc.RpcError) -> str:
    """Say why a call failed. The words may be the server's, so they are made safe to print."""
    details = error.details() or error.code().name
    words = "".join(letter if letter.isprintable() else " " for letter in details[:400])
    if any(sign in details for sign in ("SSL_ERROR_SSL", "Hostname Verification", "Peer name")):
        return (
            "TLS failed: the invitation does not vouch for whoever answers there, or they refuse this certificate. "
            f"Check the address and both machines' clocks, and exempt the address from any TLS inspection. {words}"
        )
    return words


def proxy_for(address: str) -> str | None:
    """Return the proxy for an address as http://[USER:PASSWORD@]HOST:PORT, or None if none applies.

    The login is percent-encoded. A proxy that cannot be used raises UserError.
    """
    proxies = urllib.request.getproxies_environment()
    kind = next((kind for kind in _PROXY_PRECEDENCE if kind in proxies), None)
    if not kind or is_loopback(address) or _is_exempt(address, proxies.get("no_grpc") or proxies.get("no", "")):
        return None
    return _normalised(proxies[kind].strip(), f"{kind}_proxy")


def route_to(address: str) -> tuple[str, list[tuple[str, str | int]]]:
    """Return the HOST:PORT that a channel to `address` dials, and the gRPC options that take it on from there."""
    options: list[tuple[str, str | int]] = [("grpc.enable_http_proxy", 0)]
    proxy = proxy_for(address)
    if not proxy:
        return address, options
    login, _, target = urlsplit(proxy).netloc.rpartition("@")
    # The authority is the name that the server's certificate must have.
    options += [("grpc.http_connect_server", address), ("grpc.default_authority", address)]
    if login:
        encoded = base64.b64encode(unquote_to_bytes(login)).decode()
        options.append(("grpc.http_connect_headers", f"Proxy-Authorization:Basic {encoded}"))
    return target, options


def _normalised(url: str, variable: str) -> str:
    """Return a proxy's URL in one form. No error shows any of `url`, since a password could be anywhere in it."""
    scheme, has_scheme, rest = url.partition("://")
    if has_scheme and scheme.lower() != "http":
        raise UserError(
            f"{variable} does not start with http://, and a node can use no other kind of proxy. Set it to "
            "http://HOST:PORT, through which the tunnel is encrypted all the same, or add the server to no_proxy."
        )
    if not has_scheme:
        rest = url
    login, _, target = rest.rstrip("/").rpartition("@")
    if ":" not in target or target.endswith("]"):
        target += ":80"
    try:
        host, port = split_address(target.lower())
    except ValueError:
        raise UserError(
            f"{variable} has no host and port that can be read. Set it to http://HOST:PORT, with USER:PASSWORD@ "
            "before the host if the proxy needs a login."
        ) from None
    if login:
        user, _, password = login.partition(":")
        login = f"{_quoted(user)}:{_quoted(password)}@"
    if ":" in host:
        host = f"[{host}]"
    return f"http://{login}{host}:{port}"


def _quoted(text: str) -> str:
    return quote(unquote_to_bytes(text.encode(errors="surrogateescape")), safe="")


def _is_exempt(address: str, no_proxy: str) -> bool:
    ip = ip_of(split_address(address)[0])
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ip and ip in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return bool(urllib.request.proxy_bypass_environment(address, {"no": no_proxy}))  # type: ignore[attr-defined]
