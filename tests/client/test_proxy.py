"""A node goes through the proxy that the environment names, or says why it cannot. It never goes round it."""

import base64
import os
import threading
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest

from dopafed_client.home.credentials import proxy_for, reason
from dopafed_client.node.join import read_invite
from dopafed_common.errors import UserError
from dopafed_common.identity.certificates import split_address
from dopafed_common.wire.frames import CHECK
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.transport.endpoint import listening
from programs import free_address
from relay import Relay

pytestmark = pytest.mark.quick

SERVER = "fl.test:8443"


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def line(tmp_path):
    """A server whose name only the proxy knows."""
    server = ServerHome.create(tmp_path, SERVER, listen := free_address())
    with listening(server), Relay(split_address(listen), proxy=True) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        credentials = read_invite(server.invite("a", tmp_path))[1]
        yield SimpleNamespace(credentials=credentials, proxy=f"127.0.0.1:{proxy.server_address[1]}", asked=proxy.asked)
        proxy.shutdown()


@pytest.mark.parametrize(
    ("given", "normal"),
    [
        ("proxy.test:3128", "http://proxy.test:3128"),
        (" HTTP://Proxy.Test:3128/ ", "http://proxy.test:3128"),
        ("http://proxy.test", "http://proxy.test:80"),
        ("http://[::1]", "http://[::1]:80"),
        ("http://[::1]:3128", "http://[::1]:3128"),
        ("it:Secret@proxy.test", "http://it:Secret@proxy.test:80"),
        ("http://it@proxy.test:1", "http://it:@proxy.test:1"),
        ("http://it:a@b/c#d@proxy.test:1", "http://it:a%40b%2Fc%23d@proxy.test:1"),
        ("http://it:a%40b@proxy.test:1", "http://it:a%40b@proxy.test:1"),
    ],
)
def test_a_proxy_has_one_form_with_a_port(given, normal, monkeypatch):
    monkeypatch.setenv("https_proxy", given)
    assert proxy_for(SERVER) == normal


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("https://it:secret@proxy.test:3128", "does not start with http://"),
        ("socks5://it:secret@proxy.test:1080", "does not start with http://"),
        ("it:secret://@proxy.test:3128", "does not start with http://"),
        ("http://it:secret", "no host and port"),
        ("http://it:secret@", "no host and port"),
        ("http://it:secret@proxy.test:70000", "no host and port"),
        ("http://it:secret@proxy.test:80/proxy.pac", "no host and port"),
    ],
)
def test_a_proxy_that_cannot_be_used_is_refused_without_its_password(given, cause, line, monkeypatch):
    monkeypatch.setenv("https_proxy", given)
    with pytest.raises(UserError, match=f"^https_proxy .*{cause}") as raised:
        line.credentials.dial()
    assert "secret" not in str(raised.value)
    assert proxy_for("localhost:8443") is None
    monkeypatch.setenv("no_proxy", "fl.test")
    assert proxy_for(SERVER) is None


def test_the_variables_count_in_the_order_that_the_manual_gives(monkeypatch):
    for port, name in enumerate(["all_proxy", "http_proxy", "HTTPS_PROXY", "https_proxy", "grpc_proxy"], 1):
        monkeypatch.setenv(name, f"proxy.test:{port}")
        assert proxy_for(SERVER) == f"http://proxy.test:{port}"
    monkeypatch.setenv("no_proxy", "fl.test")
    monkeypatch.setenv("no_grpc_proxy", "other.test")
    assert proxy_for(SERVER)


@pytest.mark.parametrize(
    ("start", "no_proxy", "login"),
    [
        ("HTTP://", "", None),
        ("http://it:a@b@", "", "it:a@b"),
        ("http://ward%5Cit:a%40%25é@", "", "ward\\it:a@%é"),
        # Some versions of gRPC take each of these for an exemption.
        ("http://", "l.test", None),
        ("http://", "other.test, ", None),
    ],
)
def test_the_call_goes_through_the_proxy(start, no_proxy, login, line, monkeypatch):
    monkeypatch.setenv("https_proxy", start + line.proxy)
    monkeypatch.setenv("no_proxy", no_proxy)
    assert line.credentials.call(CHECK, b"", 10)
    request, *headers = line.asked[0].splitlines()
    assert request.startswith(f"CONNECT {SERVER} ")
    sent = [base64.b64decode(one.split()[-1]).decode() for one in headers if one.startswith("Proxy-Authorization")]
    assert sent == ([login] if login else [])


def test_the_servers_name_is_checked_through_a_proxy(line, monkeypatch):
    monkeypatch.setenv("https_proxy", line.proxy)
    with pytest.raises(grpc.RpcError) as raised:
        replace(line.credentials, address="other.test:8443").call(CHECK, b"", 10)
    assert "TLS failed" in reason(raised.value)
