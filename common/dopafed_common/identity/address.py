"""Network addresses, written as HOST:PORT."""

import ipaddress
import re
from typing import Annotated

from pydantic import AfterValidator

_ADDRESS = re.compile(r"(?:\[(?P<six>[0-9a-fA-F:.]+)\]|(?P<host>[A-Za-z0-9][A-Za-z0-9._-]*)):(?P<port>[0-9]{1,5})")


def split_address(address: str) -> tuple[str, int]:
    """Return an address's host, without brackets, and its port. Raise ValueError if it is not HOST:PORT."""
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match["port"]) < 65536:
        raise ValueError("should be HOST:PORT, such as fl.example.org:8443 or [::1]:8443")
    return match["six"] or match["host"], int(match["port"])


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return the host as an IP address, or None if it is a name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(address: str) -> bool:
    """Return whether an address is on this machine's loopback interface."""
    host, _ = split_address(address)
    ip = ip_of(host)
    return ip.is_loopback if ip else host == "localhost"


def _address(text: str) -> str:
    split_address(text)
    return text


Address = Annotated[str, AfterValidator(_address)]
