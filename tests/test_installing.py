"""The lock, the scripts and the compose settings that docs/installing.md relies on."""

import os
import re
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dopafed_client.home.credentials import proxy_for
from programs import eventually

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
LOCK = (DEPLOY / "lock" / "requirements.txt").read_text()
TRIAL = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
NODE = yaml.safe_load((DEPLOY / "node.compose.yml").read_text())["services"]["node"]


def entries(text):
    return [line for line in text.replace("\\\n", "").splitlines() if not line.startswith("#")]


@pytest.mark.quick
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_the_lock_satisfies_the_projects_ranges(python):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    machine = {"python_version": python, "python_full_version": f"{python}.0", "sys_platform": "linux"}
    pins = {}
    for entry in entries(LOCK + (DEPLOY / "lock" / "torch.txt").read_text()):
        pin = Requirement(entry.partition("--hash")[0])
        if not pin.marker or pin.marker.evaluate(machine):
            pins[canonicalize_name(pin.name)] = str(pin.specifier).removeprefix("==")
    unmet = [
        str(needed)
        for needed in map(Requirement, project["project"]["dependencies"] + project["build-system"]["requires"])
        if (name := canonicalize_name(needed.name)) not in pins or pins[name] not in needed.specifier
    ]
    assert unmet == [], "Run deploy/lock/update."


@pytest.mark.quick
def test_the_lock_has_only_hashed_pins_and_nothing_of_cuda():
    for entry in entries(LOCK):
        assert re.fullmatch(r"[\w.-]+==[\w.]+( ;[^/@]+?)?( +--hash=sha256:[0-9a-f]{64})+", entry)
        assert not re.match(r"torch==|nvidia-|cuda-|triton", entry), "Add it to deploy/lock/cuda.txt."


@pytest.mark.quick
def test_onnxruntimes_telemetry_is_off_before_it_can_be_imported():
    code = "import dopafed, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1 False\n"


def test_compose_leaves_dockers_proxy_alone_but_the_trial_reaches_its_server_directly(monkeypatch):
    for service in (NODE, *TRIAL.values()):
        assert not {"https_proxy", "http_proxy", "no_proxy"} & {name.lower() for name in service["environment"]}
    monkeypatch.setenv("grpc_proxy", "http://proxy.test:3128")
    monkeypatch.setenv("no_grpc_proxy", "other.test")
    assert proxy_for("server:8443")
    for name, value in TRIAL["north"]["environment"].items():
        monkeypatch.setenv(name, value)
    assert proxy_for("server:8443") is None


def test_up_builds_afresh_and_a_trial_never_replaces_a_nodes_image():
    assert [service["pull_policy"] for service in (NODE, *TRIAL.values()) if "build" in service] == ["build"] * 2
    assert NODE["image"] not in {service["image"] for service in TRIAL.values()}


def unit_settings(name):
    lines = (DEPLOY / "systemd" / f"dopafed-{name}.service").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))


def test_the_server_and_the_node_share_no_user_folder_or_variables():
    node, server = unit_settings("node"), unit_settings("server")
    for setting in ("User", "StateDirectory", "EnvironmentFile"):
        assert node[setting] != server[setting]
    for unit in (node, server):
        assert unit["StateDirectoryMode"] == "0700"
        assert set(re.findall(r"/var/lib/([\w-]+)", " ".join(unit.values()))) == set(unit["StateDirectory"].split())


def test_no_service_or_container_may_dump_core():
    assert [unit_settings(name)["LimitCORE"] for name in ("node", "server")] == ["0", "0"]
    for service in (NODE, *TRIAL.values()):
        assert service["ulimits"]["core"] == 0


@contextmanager
def container(home, log, *command):
    """The node's entry point as a process."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"DOPAFED_HOME": str(home), "PATH": path}
    with log.open("w") as output:
        process = psutil.Popen([DEPLOY / NODE["entrypoint"][0], *command], env=environment, stderr=output)
    try:
        yield process
    finally:
        if process.is_running():
            for one in (*process.children(), process):
                one.kill()
            process.wait()


def test_a_container_ends_when_it_is_stopped_or_its_node_dies_but_not_when_that_is_revoked(site, few_cells, tmp_path):
    site.enrol("a", few_cells)
    home, log = site.folder / "a", tmp_path / "log"
    with container(home, log, *NODE["command"]) as process:
        eventually(lambda: "Connected" in log.read_text())
        process.terminate()
        assert process.wait(60) == 130
    with container(home, log, *NODE["command"]) as process:
        eventually(lambda: "Connected" in log.read_text())
        process.children()[0].kill()
        assert process.wait(60) == 137
    site.server.revoke("a")
    with container(home, log, *NODE["command"]) as process:
        eventually(lambda: process.name() == "sleep" or process.poll() is not None)
        assert process.poll() is None
        assert "revoked" in log.read_text()
        assert "needs a person" in log.read_text()
        process.terminate()
        process.wait(60)
    with container(home, log, "node", "join", tmp_path / "absent.invite") as process:
        assert process.wait(60) == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can become another user.")
@pytest.mark.parametrize(("caller", "named"), [({"SUDO_USER": "ada"}, "ada"), ({}, "root")])
def test_the_hospital_command_has_the_services_settings_and_names_the_person(caller, named, tmp_path):
    (tmp_path / "env").write_text("https_proxy='http://it:a$b@proxy.test:3128'\nno_proxy='a.test, b.test'\n")
    script = (DEPLOY / "systemd" / "hospital").read_text().replace("/etc/dopafed.env", str(tmp_path / "env"))
    script = script.replace("-u dopafed", "-u nobody").replace("/opt/dopafed/bin/dopafed node", "printenv")
    environment = {"PATH": os.environ["PATH"], "grpc_proxy": "http://callers.test:1", **caller}
    printed = subprocess.check_output(["/bin/sh", "-c", script], env=environment, text=True).splitlines()
    unit = (DEPLOY / "systemd" / "dopafed-node.service").read_text()
    assert {"USER=nobody", f"SUDO_USER={named}", *re.search("(?m)^Environment=(.*)", unit)[1].split()} <= set(printed)
    proxies = sorted(line for line in printed if "_proxy=" in line)
    assert proxies == ["https_proxy=http://it:a$b@proxy.test:3128", "no_proxy=a.test, b.test"]


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can become another user.")
def test_the_hospital_command_may_not_dump_core(tmp_path):
    script = (DEPLOY / "systemd" / "hospital").read_text().replace("/etc/dopafed.env", str(tmp_path / "env"))
    script = script.replace("-u dopafed", "-u nobody").replace("/opt/dopafed/bin/dopafed node", "cat /proc/self/limits")
    assert re.search("Max core file size +0 +0 ", subprocess.check_output(["/bin/sh", "-c", script], text=True))
