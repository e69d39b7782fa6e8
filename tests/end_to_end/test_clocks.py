"""A clock that is wrong for a while. dopafed's own reading of it is shifted; TLS is real, and reads the true time."""

from contextlib import contextmanager
from datetime import datetime, timedelta

import pytest

from dopafed_client.home.folder import NodeHome
from dopafed_client.node.check import check_connection
from dopafed_client.node.join import join, renew_if_due
from dopafed_common.wire.frames import CHECK
from dopafed_server.enrolment import authority
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.transport.endpoint import listening
from programs import free_address
from running_node import running_node

READERS = {
    "node": ["dopafed_client.home.credentials", "dopafed_client.node.join"],
    "server": ["dopafed_server.enrolment.authority"],
}


@contextmanager
def clocks(**days_ahead):
    with pytest.MonkeyPatch.context() as patch:
        for machine, days in days_ahead.items():

            class Shifted(datetime):
                @classmethod
                def now(cls, zone=None, days=days):
                    return datetime.now(zone) + timedelta(days)

            for module in READERS[machine]:
                patch.setattr(f"{module}.datetime", Shifted)
        yield


def joined(site, days_left=365):
    invite = site.server.invite("a", site.folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(authority._DAYS, authority.Role.HOSPITAL, days_left)
        return join(site.folder / "a", invite)


def is_welcome(site):
    """With what a restart would find on the disk."""
    credentials = NodeHome(site.folder / "a").credentials()
    return credentials.flaw() is None and bool(credentials.call(CHECK, b"", 20))


@pytest.mark.parametrize("days", [800, -800])
def test_a_node_whose_own_clock_is_wrong_connects_and_warns(site, caplog, days):
    before = joined(site).membership
    with clocks(node=days), running_node(site, "a", caplog) as node:
        node.connects()
    assert "clock disagrees with the server's" in caplog.text
    assert NodeHome(site.folder / "a").membership == before


def test_a_node_waits_while_the_servers_clock_is_past_its_certificate(site, caplog):
    joined(site)
    with running_node(site, "a", caplog) as node:
        node.connects()
        with clocks(server=800):
            node.waits_because("By the server's clock, this certificate expired")
            site.server.invite("a", site.folder)  # The researcher believes it, which must not cost the node its place.
        node.connects()


def test_a_node_that_has_lapsed_waits_and_takes_up_a_new_enrolment(site, caplog):
    home = joined(site, days_left=-0.01)
    with running_node(site, "a", caplog) as node:
        node.waits_because("set the clock. Otherwise ask the researcher for a new invitation")
        (failure,) = [found for found in check_connection(home.credentials()) if found.passed is False]
        assert "expired on" in failure.words
        join(site.folder / "a", site.server.invite("a", site.folder))
        node.connects()


@pytest.mark.parametrize("server", [-300, 0, 50, 300])
@pytest.mark.parametrize(("days_left", "node"), [(365, 300), (100, 0), (100, 50)])
def test_renewals_under_wrong_clocks_leave_a_certificate_that_is_no_worse(site, days_left, node, server):
    home = joined(site, days_left)
    first = home.credentials()
    with clocks(node=node, server=server):
        for _ in range(3):
            renew_if_due(home)
    assert is_welcome(site)
    assert first.call(CHECK, b"", 20)  # A stream that it opened goes on.
    gain = home.credentials().require_sound().not_valid_after_utc - first.require_sound().not_valid_after_utc
    on_offer, seems_expired = 365 + server - days_left, server > days_left
    assert gain.days == (on_offer if on_offer > 30 and not seems_expired else 0)


def test_a_node_that_joins_while_the_servers_clock_is_ahead_is_welcome_afterwards(site):
    invite = site.server.invite("a", site.folder)
    with clocks(server=10):
        join(site.folder / "a", invite)
    assert is_welcome(site)


def test_a_renewal_that_cannot_be_stored_is_not_relied_on(site, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    home = joined(site, days_left=100)
    monkeypatch.setattr("dopafed_client.node.join.write_whole", full_disk)
    for _ in range(3):
        with pytest.raises(OSError, match="No space"):
            renew_if_due(home)
    assert is_welcome(site)


def test_a_server_says_when_its_own_certificate_is_out_of_date(tmp_path, caplog):
    with clocks(server=30):
        server = ServerHome.create(tmp_path, free_address(), None)
    with listening(server):
        assert "No hospital can connect until the clock is set" in caplog.text
