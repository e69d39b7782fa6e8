"""One real `node run`, as hospital IT watches it through two studies."""

import json
import re
import shlex
import sys
from contextlib import ExitStack, closing
from importlib.metadata import version

import psutil

from dopafed.simulation.demo import CLASSES, write_cells
from dopafed_client.boundary.entries import Release
from dopafed_client.consent.approval import approve
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.node.join import join
from dopafed_client.node.status import status_of
from dopafed_common.data.listing import read_listing
from dopafed_server import status as server_status
from dopafed_server.enrolment.home import ServerHome
from programs import COLD_COMMAND, COMMAND, dopafed, eventually, free_address, in_process, running

PURPOSE = "$(touch planted); `touch planted`"
STUDY = f"""
classes = {list(CLASSES)}
hospitals = ["a", "b", "c"]
about.purpose = "{PURPOSE}"
privacy.min_hospitals = 2
model = {{ name = "cnn", image_size = 8 }}
training = {{ rounds = 100000, sampling_rate = 1.0 }}
"""
TELL = "import os, sys; open(os.environ['DOPAFED_DIGEST'] + '.told', 'w').write(sys.stdin.read())"


def test_a_node_is_light_between_studies_and_says_how_it_is(tmp_path):
    assert dopafed("--version", command=COLD_COMMAND).stdout == f"dopafed {version('dopafed')}\n"
    data, server = write_cells(tmp_path / "data", 8, 1), ServerHome.create(tmp_path, free_address(), None)
    (tmp_path / "study.toml").write_text(STUDY)
    serve, log = ("server", "run", tmp_path / "study.toml", "--home", tmp_path), tmp_path / "server.log"

    def command(name, *arguments, status=0):
        return in_process("node", *arguments, "--home", tmp_path / name, status=status).out

    def releases():
        with closing(homes["a"].ledger()) as ledger:
            return [entry for _, entry in ledger.entries() if isinstance(entry, Release)]

    def is_light():
        return not node.children() and not any("torch" in part.path for part in node.memory_maps())

    with ExitStack() as stack:
        with running(*serve, log=log):
            homes = {name: join(tmp_path / name, server.invite(name, tmp_path), 120) for name in "abc"}
            assert "Problem: The node is not running" in command("a", "status", status=3)
            for name, home in homes.items():
                add_dataset(home, "data", read_listing(data), epsilon_cap=9.0, delta_cap=1e-4, unit=None, colluders=1)
                flags = "--home", tmp_path / name, "--on-request", shlex.join([sys.executable, "-c", TELL])
                program = COLD_COMMAND if name == "a" else COMMAND  # The test watches what this one loads.
                process = stack.enter_context(
                    running("node", "run", *flags, log=tmp_path / f"{name}.log", cwd=tmp_path / name, command=program)
                )
                if name == "a":
                    node = psutil.Process(process.pid)
            (first,) = eventually(homes["c"].proposals)
            told = tmp_path / "c" / f"{first.digest}.told"
            eventually(lambda: told.exists() and PURPOSE in told.read_text())
            assert not (tmp_path / "c" / "planted").exists()
            assert json.loads(command("c", "status", "--json"))["requests"] == [first.digest]
            command("c", "decline", first.digest, "--note", "A private reason")
            eventually(lambda: server_status.status_of(server)["problems"] == ["c: declined"])
            assert "private" not in in_process("server", "status", "--json", "--home", tmp_path, status=1).out
            eventually(lambda: "--without c" in log.read_text())
            eventually(lambda: server_status.status_of(server)["hospitals"]["a"]["in_study"] == "unread")

        eventually(lambda: not status_of(homes["a"])["connected"] and is_light())
        assert "All is well" in command("a", "status")
        assert re.search(r"TLS +not tried +No server answers", command("a", "check"))

        with running(*serve, "--without", "c", log=log, command=COLD_COMMAND) as serving:
            for name in "ab":
                (study,) = eventually(lambda name=name: homes[name].proposals()[1:])
                approve(homes[name], study.digest, None)
            assert list(study.terms.hospitals) == ["a", "b"]
            eventually(lambda: len(releases()) > 5)
            command("a", "exclude", read_listing(data).records[0].patient)
            command("a", "backup", tmp_path / "a.tar.gz")
            eventually(lambda: releases()[-1].exclusions == 1)
            assert "lost" not in log.read_text()

            (worker,) = node.children()
            worker.suspend()
            assert "a has not answered for" in eventually(
                lambda: str(server_status.status_of(server)["problems"] or "")
            )
            assert "work has not answered for" in eventually(lambda: str(status_of(homes["a"])["problems"] or ""))
            assert "has been waiting for this node" in command("a", "status", status=1)
            worker.kill()
            eventually(lambda: "ended with status -9" in str(status_of(homes["a"])["problems"]))
            sent = len(releases())
            eventually(lambda: len(releases()) > sent and status_of(homes["a"])["healthy"])
            in_process("server", "finish", "--home", tmp_path)
            assert serving.wait(100) == 0

        assert (homes["a"].run_folder(study) / "model.safetensors").exists()
        eventually(is_light)
        command("a", "status")
        assert json.loads(in_process("server", "status", "--json", "--home", tmp_path).out)["healthy"]
    lines = (tmp_path / "a.log").read_text().splitlines()
    assert len(lines) > 4
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ ", line) for line in lines), lines
