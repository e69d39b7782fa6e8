import queue
import shutil
import stat
import threading

import grpc
import pytest

from dopafed_client.home.credentials import Credentials
from dopafed_client.home.folder import TLS_KEY
from dopafed_client.node.join import join
from dopafed_common.errors import UserError
from dopafed_common.identity.certificates import Invite
from dopafed_common.identity.keys import public_identity
from dopafed_common.wire.frames import PROTOCOL, SERVICE, SESSION
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.transport.endpoint import listening
from programs import eventually, free_address


def dial(*parts):
    return Credentials(*parts).dial()


def session_status(channel, metadata=(PROTOCOL,)):
    with channel:
        call = channel.stream_stream(f"/{SERVICE}/{SESSION}")(iter([]), metadata=metadata, timeout=30)
        return call.code()


def read_invite(path):
    return Invite.checked(path.read_bytes(), "The invitation")


def test_only_a_hospitals_certificate_opens_a_session(site, tmp_path):
    address, authority = site.server.settings.address, site.server.settings.authority
    invite = read_invite(site.server.invite("a", tmp_path))
    node = join(tmp_path / "a", tmp_path / "a.invite")
    member = (address, authority, node.membership.certificate, (node.folder / TLS_KEY).read_bytes())
    foreign = read_invite(ServerHome.create(tmp_path / "other", address, None).invite("a", tmp_path / "other"))
    codes = grpc.StatusCode

    assert session_status(dial(*member)) == codes.OK
    assert session_status(dial(*member), [(PROTOCOL[0], "0")]) == codes.FAILED_PRECONDITION
    assert session_status(dial(address, authority, invite.certificate, invite.key.encode())) == codes.PERMISSION_DENIED
    assert session_status(dial(address, authority, foreign.certificate, foreign.key.encode())) == codes.UNAVAILABLE
    anonymous = grpc.secure_channel(address, grpc.ssl_channel_credentials(authority.encode()))
    assert session_status(anonymous) == session_status(grpc.insecure_channel(address)) == codes.UNAVAILABLE


def test_a_hospital_trusts_only_the_authority_in_its_invitation(site, tmp_path):
    genuine = read_invite(site.server.invite("a", tmp_path))
    other = ServerHome.create(tmp_path / "other", genuine.address, None)
    (tmp_path / "a.invite").write_bytes(genuine.model_copy(update={"authority": other.settings.authority}).encoded())
    with pytest.raises(UserError, match="another server's authority"):
        join(tmp_path / "a", tmp_path / "a.invite", patience=2)
    with pytest.raises(UserError, match=r"secure connection.*does not vouch"):
        join(tmp_path / "a", other.invite("a", tmp_path), patience=2)
    assert site.server.identities() == {}


def test_an_invitation_works_once_and_only_the_newest(site, tmp_path):
    older = shutil.copy(site.server.invite("a", tmp_path), tmp_path / "older.invite")
    invite = site.server.invite("a", tmp_path)
    with pytest.raises(UserError, match="newer one"):
        join(tmp_path / "first", older)
    node = join(tmp_path / "first", invite)
    with pytest.raises(UserError, match="already been used"):
        join(tmp_path / "second", invite)
    assert site.server.identities() == {"a": public_identity(node.identity)}


def test_a_join_whose_answer_was_lost_can_be_repeated(site, tmp_path):
    invite = site.server.invite("a", tmp_path)
    node = join(tmp_path / "a", invite)
    with pytest.raises(UserError, match="already joined"):
        join(tmp_path / "a", invite)
    (node.folder / "node.json").unlink()
    assert join(tmp_path / "a", invite).membership == node.membership


def test_secrets_are_private(site, tmp_path):
    node = join(tmp_path / "a", invite := site.server.invite("a", tmp_path))
    secrets = [invite, node.folder / "ledger.sqlite", *node.folder.glob("*.key"), *site.server.folder.glob("*.key")]
    secrets += [node.folder / "node.json", site.server.folder / "hospitals.json"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in secrets] == [0o600] * 8


def test_a_second_server_neither_replaces_the_keys_nor_shares_the_port(site):
    with pytest.raises(UserError, match="already a server"):
        ServerHome.create(site.folder, "localhost:1", None)
    with pytest.raises(UserError, match="Cannot listen"), listening(site.server):
        pass


@pytest.mark.parametrize("name", ["../a", "", "a b", "é", "-a", "a" * 49])
def test_a_hospitals_name_is_checked(site, name):
    with pytest.raises(UserError, match="name should be"):
        site.server.invite(name, site.folder)


@pytest.mark.parametrize("address", ["localhost", "https://localhost:1", "localhost:0", "localhost:70000", "::1:80"])
def test_an_address_is_checked(tmp_path, address):
    with pytest.raises(UserError, match="address: should be HOST:PORT"):
        ServerHome.create(tmp_path, address, None)


def test_no_call_outlives_the_listening_server(tmp_path, monkeypatch, caplog):
    """A session that ended after its server's home was removed told the log that its hospital was unknown."""
    server = ServerHome.create(tmp_path / "server", free_address(), None)
    is_removed, hang_up = threading.Event(), queue.SimpleQueue()
    before = set(threading.enumerate())
    with listening(server) as grid:
        node = join(tmp_path / "a", server.invite("a", tmp_path))
        channel = node.credentials().dial()
        call = channel.stream_stream(f"/{SERVICE}/{SESSION}")(iter(hang_up.get, None), metadata=[PROTOCOL])
        eventually(grid.connected)
        detach = grid.detach

        def late_detach(link):
            is_removed.wait(0.5)  # This runs out, unless the server has left the session behind.
            detach(link)

        monkeypatch.setattr(grid, "detach", late_detach)
    shutil.rmtree(server.folder)
    is_removed.set()
    hang_up.put(None)
    assert call.code() != grpc.StatusCode.OK
    channel.close()
    handlers = [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("ThreadPool")]
    assert (handlers, grid.connected()) == ([], {})
    assert "Refused" not in caplog.text
