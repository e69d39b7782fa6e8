"""Which proxy, if any, leads to the server. gRPC's own rules ignore the variables' upper-case forms."""

import ipaddress
import urllib.request
from contextlib import suppress

from dopafed_common.identity.address import ip_of, is_loopback, split_address


def proxy_for(address: str) -> str | None:
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get("grpc") or proxies.get("https") or proxies.get("http")
    if not proxy or is_loopback(address) or _is_exempt(address, proxies.get("no_grpc") or proxies.get("no", "")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_exempt(address: str, no_proxy: str) -> bool:
    ip = ip_of(split_address(address)[0])
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ip and ip in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return bool(urllib.request.proxy_bypass_environment(address, {"no": no_proxy}))  # type: ignore[attr-defined]
