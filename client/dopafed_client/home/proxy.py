"""Which proxy, if any, leads to the server, and how gRPC is made to use it.

gRPC's own rules ignore the variables' upper-case forms, and it connects directly, without a word, whenever it cannot
read a proxy's URL or thinks that `no_proxy` applies. Those rules differ between its versions. So they are turned off,
and the proxy itself is the channel's target: such a channel may fail, but it has no way round.
"""

import base64
import ipaddress
import urllib.request
from contextlib import suppress
from urllib.parse import quote, unquote_to_bytes, urlsplit

from dopafed_common.errors import UserError
from dopafed_common.identity.address import ip_of, is_loopback, split_address

_PRECEDENCE = ("grpc", "https", "http", "all")


def proxy_for(address: str) -> str | None:
    """As http://[USER:PASSWORD@]HOST:PORT, with the login percent-encoded. A proxy that cannot be used is an error."""
    proxies = urllib.request.getproxies_environment()
    kind = next((kind for kind in _PRECEDENCE if kind in proxies), None)
    if not kind or is_loopback(address) or _is_exempt(address, proxies.get("no_grpc") or proxies.get("no", "")):
        return None
    return _normalised(proxies[kind].strip(), f"{kind}_proxy")


def route_to(address: str) -> tuple[str, list[tuple[str, str | int]]]:
    """The HOST:PORT that a channel to `address` dials, and the options that take it on from there."""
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
    """No message shows any part of `url`, because a misread password could be anywhere in it."""
    scheme, has_scheme, rest = url.partition("://")
    if has_scheme and scheme.lower() != "http":
        raise UserError(
            f"{variable} does not start with http://, and a node can use no other kind of proxy. Set it to "
            "http://HOST:PORT, through which the tunnel is encrypted all the same, or add the server to no_proxy."
        )
    login, _, target = (rest if has_scheme else url).rstrip("/").rpartition("@")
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
    return f"http://{login}[{host}]:{port}" if ":" in host else f"http://{login}{host}:{port}"


def _quoted(text: str) -> str:
    return quote(unquote_to_bytes(text.encode(errors="surrogateescape")), safe="")


def _is_exempt(address: str, no_proxy: str) -> bool:
    ip = ip_of(split_address(address)[0])
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ip and ip in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return bool(urllib.request.proxy_bypass_environment(address, {"no": no_proxy}))  # type: ignore[attr-defined]
