"""`server status` and `server finish`, against a real `server run`."""

import http.client
import json
import re
import threading
from contextlib import closing, nullcontext, suppress

import pytest

from dopafed.simulation.demo import CLASSES
from dopafed_client.consent.approval import approve, withdraw
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.node.app import client_app
from dopafed_client.node.connection import session
from dopafed_client.node.join import join
from dopafed_common.data.listing import read_listing
from dopafed_common.display import silent
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.study.file import read_plan
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.rounds.delays import Limits
from dopafed_server.service import run_study
from dopafed_server.status import status_words
from dopafed_server.submissions import finish
from local_site import participant_of
from programs import dopafed, eventually, free_address, running

STUDY = f"""
classes = {list(CLASSES)}
hospitals = ["a", "b", "c"]
model = {{ name = "cnn", image_size = 8 }}
training = {{ rounds = 100000, sampling_rate = 1.0 }}
"""


def serve(node, stop):
    with closing(participant_of(node, Machine())) as participant, suppress(UserError):
        while not stop.wait(0.2):
            session(node, client_app(lambda _: nullcontext(participant)))


@pytest.fixture
def cells(few_cells):
    return few_cells


@pytest.mark.parametrize("server_is", ["running", "stopped"])
def test_status_says_why_a_study_has_stalled_and_finish_ends_it(cells, tmp_path, server_is):
    server, stop, out = ServerHome.create(tmp_path, free_address(), None), threading.Event(), tmp_path / "out"
    (tmp_path / "study.toml").write_text(STUDY)
    assert "not running" in status_words(server)
    with pytest.raises(UserError, match="nothing to finish"):
        finish(server, None, silent)

    (leftover := server.folder / ".status.json.x.unfinished").touch()
    command = "server", "run", tmp_path / "study.toml", "--out", out, "--home", tmp_path
    command += "--page-listen", (page := free_address())
    with running(*command, log=tmp_path / "log") as process:
        try:
            eventually(lambda: "waiting for a, b, c to join" in status_words(server))
            assert not leftover.exists()
            nodes = [join(tmp_path / name, server.invite(name, tmp_path)) for name in "abc"]
            for node in nodes:
                add_dataset(node, "data", read_listing(cells), epsilon_cap=3.0, delta_cap=1e-5, unit=None, colluders=1)
                threading.Thread(target=serve, args=(node, stop), daemon=True).start()
            for node in nodes:
                (study,) = eventually(node.proposals)
                approve(node, study.digest, None)
            # The status names a round that is still under way, and the withdrawal may lose it.
            eventually(lambda: re.search(r"round ([2-9]\d|[\d,]{3,}) of 100,000 of training", status_words(server)))
            withdraw(nodes[1], study.digest)
            server.revoke("c")
            table = r"a +until \S+ +connected +ready\nb .* connected +closed\nc +revoked +not connected +revoked"
            eventually(lambda: re.search(table, status_words(server)))

            (connection := http.client.HTTPConnection(page, timeout=100)).request("GET", "/")
            assert re.search(r"statistics 1 to 3; training 1 to \d\d", connection.getresponse().read().decode())

            if server_is == "stopped":
                process.kill()
                process.wait()
                changed = read_plan(tmp_path / "study.toml").changed({"privacy.epsilon": 1.0})
                with pytest.raises(UserError, match="other settings"):
                    run_study(server, changed, out, Machine(), silent, Limits())
            assert "finished early" in dopafed("server", "finish", "--home", tmp_path).stdout
            assert process.wait(100) == (0 if server_is == "running" else -9)
        finally:
            stop.set()

    result = json.loads((out / "result.json").read_text())
    assert result["rounds"]["done"] > 10
    assert result["rounds"]["unused"] > 90_000
    assert (nodes[0].run_folder(study) / "model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match="finished already"):
        finish(server, None, silent)
