"""The commands of docs/deployment.md, read from that page."""

import json
import os
import re
import shutil
import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import relay
from dopafed.simulation.demo import CLASSES
from dopafed_client.home.folder import NodeHome
from machines import SERVER_IP, Machine, network
from programs import HUNG, eventually, free_address

pytestmark = pytest.mark.usefixtures("seeded_noise")

NAMES = ["north", "east", "south"]
HOST = "fl.example.org"
PAGE = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text()
HAS_NAMESPACES = sys.platform == "linux" and os.geteuid() == 0 and bool(shutil.which("ip"))


def documented(start):
    return re.search(rf"(?m)^dopafed {start}\b[^#\n]*", PAGE)[0].strip()


def releases(machine):
    with closing(NodeHome(machine.folder / "home").ledger()) as ledger:
        return sum(account.releases for account in ledger.accounts().values())


def said(machine, words):
    return words in machine.log.read_text()


@pytest.fixture
def scans(few_cells, tmp_path):
    folder = shutil.copytree(few_cells, tmp_path / "scans")
    labels = (folder / "labels.csv").read_text()
    (folder / "labels.csv").write_text(labels.replace(CLASSES[0], "normal").replace(CLASSES[1], "abnormal"))
    return folder


def begin(services, hub, hospitals, scans, address):
    """Everything up to the approvals. Returns the server's process, and the nodes'."""
    hub.run(documented("study new"))
    study = hub.folder / "study.toml"
    small = study.read_text().replace("facebook/dinov2-small", "cnn").replace("# image_size = 224", "image_size = 8")
    study.write_text(small.replace("# rounds = 100", "rounds = 100"))
    assert "ε = 2.99" in hub.run(documented("study plan"))
    hub.run(documented("server init").replace(f"{HOST}:8443", address))
    server, nodes = services.enter_context(hub.service(documented("server run"))), []
    eventually(lambda: said(hub, "Listening"))
    for name, hospital in zip(NAMES, hospitals, strict=True):
        hub.run(documented("server invite").replace("north", name))
        shutil.move(hub.folder / f"{name}.invite", hospital.folder)
        hospital.run(documented("node join").replace("north", name))
        hospital.run(documented("node add").replace("/data/scans", str(scans)))
        nodes.append(services.enter_context(hospital.service(documented("node run"))))
    return server, nodes


def approve(hospital):
    eventually(lambda: said(hospital, "is proposed"))
    (digest,) = re.findall(r"node approve (\w+)", hospital.run(documented("node review")))
    assert releases(hospital) == 0
    hospital.run(documented("node approve").replace("DIGEST", digest))


def finished(hub, hospitals):
    result = json.loads((hub.folder / "runs" / "first" / "result.json").read_text())
    assert "seconds" not in result
    for hospital in hospitals:
        (folder,) = (hospital.folder / "home" / "node" / "runs").iterdir()
        assert json.loads((folder / "result.json").read_text()) == result
    assert "16.2% of the budget of 12 patients" in hospitals[0].run("dopafed node ledger")
    assert not any(said(machine, "Traceback") for machine in (hub, *hospitals))
    return result


@pytest.mark.skipif(not HAS_NAMESPACES, reason="needs root and iproute2")
def test_across_machines_with_a_partition_and_a_relay_that_cuts_idle_connections(scans, tmp_path):
    with network(tmp_path, ["hub", *NAMES]) as (hub, *hospitals), ExitStack() as services:
        north, east, south = hospitals
        for hospital in hospitals:
            hospital.resolve(HOST, "127.0.0.1" if hospital is south else SERVER_IP)
        services.enter_context(south.service(f"python {relay.__file__} {SERVER_IP} 8443 4"))
        server, _ = begin(services, hub, hospitals, scans, f"{HOST}:8443")

        assert "FAILED" not in east.run("dopafed node check")
        east.resolve(None, None)
        assert re.search(rf"DNS +FAILED +The name {HOST} is not known", east.run("dopafed node check", status=2))
        east.resolve(HOST, SERVER_IP)

        approve(south)
        eventually(lambda: said(south, "Cut an idle connection"))
        assert re.search(r"north +until \S+ +connected +unread", hub.run("dopafed server status"))
        approve(north)
        approve(east)

        eventually(lambda: releases(north) > 10)
        north.unplug()
        eventually(lambda: said(hub, "north (not connected)") and said(north, "No connection"))
        assert re.search(r"north .* not connected +not connected", hub.run("dopafed server status"))
        stalled_at = releases(north)
        north.plug()
        assert server.wait(HUNG) == 0
        assert releases(north) > stalled_at
        result = finished(hub, hospitals)
    assert result["rounds"]["lost"] >= 1
    assert result["rounds"]["done"] + result["rounds"]["lost"] == 107
    assert result["history"][-1]["stage"] == "evaluation"
    assert len(result["evaluation"]["confusion"]) == 2


@pytest.mark.skipif(HAS_NAMESPACES, reason="the test above covers it")
def test_on_one_machine(scans, tmp_path):
    hub, *hospitals = (Machine(tmp_path / name) for name in ["hub", *NAMES])
    with ExitStack() as services:
        server, _ = begin(services, hub, hospitals, scans, free_address().replace("127.0.0.1", "localhost"))
        for hospital in hospitals:
            approve(hospital)
        assert server.wait(HUNG) == 0
    assert finished(hub, hospitals)["rounds"] == {"done": 107, "lost": 0}


def test_two_nodes_cannot_run_on_one_folder_and_sigterm_stops_one_cleanly(site, few_cells, tmp_path):
    site.enrol(NAMES, few_cells)
    machine, home = Machine(tmp_path / "machine"), site.folder / "north"
    with machine.service(f"dopafed node run --home {home}") as node:
        eventually(lambda: said(machine, "Connected"))
        assert "already running" in machine.run(f"dopafed node run --home {home}", status=2)
        node.send_signal(signal.SIGTERM)
        assert node.wait(60) == 130
