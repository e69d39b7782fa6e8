"""`node check`, proxies, and a node without internet."""

import os
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from dopafed_client.consent.approval import approve
from dopafed_client.home.credentials import proxy_for
from dopafed_client.node.check import check_connection, check_machine
from dopafed_client.node.join import join, read_invite
from dopafed_common.errors import UserError
from dopafed_common.identity.certificates import split_address
from dopafed_common.inputs.backbones.files import keep_backbone
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.transport.endpoint import listening
from local_site import key_of
from programs import dopafed, free_address
from relay import Relay


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def failures(findings):
    return {finding.subject: finding.words for finding in findings if finding.passed is False}


def test_a_sound_node_passes_without_disturbing_its_session(site, few_cells):
    site.enrol("a", few_cells)
    site.connect("a")
    before = site.grid.connected()
    lines = dopafed("node", "check", "--home", site.folder / "a").stdout.splitlines()
    assert [line.split()[:2] for line in lines] == [
        [subject, "ok"] for subject in ("DNS", "Proxy", "TLS", "Clock", "Disk", "Ledger", "Keys", "Backbone", "Data")
    ]
    assert site.grid.connected() == before


def test_each_fault_of_the_connection_is_named_with_its_fix(site, tmp_path, monkeypatch):
    credentials = read_invite(site.server.invite("a", tmp_path))[1]
    assert failures(check_connection(credentials)) == {}
    assert "firewall" in failures(check_connection(replace(credentials, address=free_address())))["TLS"]
    other = read_invite(ServerHome.create(tmp_path / "other", credentials.address, None).invite("a", tmp_path))[1]
    assert "TLS inspection" in failures(check_connection(other))["TLS"]
    monkeypatch.setattr("dopafed_client.node.check.time", SimpleNamespace(time=lambda: time.time() + 1800))
    assert "30 minutes ahead" in failures(check_connection(credentials))["Clock"]
    site.server.revoke("a")
    assert "revoked" in failures(check_connection(credentials))["TLS"]


def test_faults_of_the_disk_and_the_data_are_named(site, cells, tmp_path, monkeypatch):
    site.enrol("a", data := shutil.copytree(cells, tmp_path / "data"))
    (data / "images" / "synthetic-0003-0.png").write_text("no picture")
    monkeypatch.setattr("dopafed_client.node.check._ROOM", 2**60)
    found = failures(check_machine(site.nodes["a"]))
    assert "synthetic-0003-0.png has changed" in found["Data"]
    assert "Make room" in found["Disk"]


@contextmanager
def read_only(path):
    """Root ignores a file's mode, but not that of a mount."""
    if os.geteuid():
        path.chmod(0o400)
    elif subprocess.run(["mount", "--bind", "-o", "ro", path, path]).returncode:
        pytest.skip("needs the right to mount a file system, or a user other than root")
    try:
        yield
    finally:
        if not os.geteuid():
            subprocess.run(["umount", "--lazy", path], check=True)
        path.chmod(0o600)


@pytest.mark.parametrize("name", ["ledger.sqlite", "ledger.sqlite-journal", "ledger.sqlite-round"])
def test_a_ledger_that_cannot_be_written_fails_until_it_can(site, few_cells, name):
    site.enrol("a", few_cells)
    node = site.nodes["a"]
    assert failures(check_machine(node)) == {}
    with read_only(node.folder / name):
        assert "ledger.sqlite" in failures(check_machine(node))["Ledger"]
    assert failures(check_machine(node)) == {}


def test_a_lost_file_list_of_an_open_study_is_named(site, few_cells):
    site.enrol("abc", few_cells)
    site.approve(site.study())
    (path := next(site.nodes["a"].folder.glob("file-lists/*"))).unlink()
    assert f"{path} is missing. Restore" in failures(check_machine(site.nodes["a"]))["Ledger"]


@pytest.mark.parametrize("form", ["label file", "class folders"])
def test_data_that_is_emptied_or_absent_is_named_as_that(site, cells, tmp_path, form):
    data = tmp_path / "data"
    if form == "label file":
        shutil.copytree(cells, data)
    else:
        for place, image in enumerate(sorted(cells.glob("images/*"))[:40]):
            (folder := data / "xy"[place % 2]).mkdir(parents=True, exist_ok=True)
            shutil.copy(image, folder)
    site.enrol("a", data, "image")
    for image in list(data.rglob("*.png")):
        image.unlink()
    assert "has been emptied" in failures(check_machine(site.nodes["a"]))["Data"]
    shutil.rmtree(data)
    assert "is absent" in failures(check_machine(site.nodes["a"]))["Data"]
    data.mkdir()
    assert "Mount its disk" in failures(check_machine(site.nodes["a"]))["Data"]


def test_a_node_joins_through_a_proxy_that_alone_knows_the_name(tmp_path, monkeypatch):
    server = ServerHome.create(tmp_path, "fl.test:8443", listen := free_address())
    with listening(server), Relay(split_address(listen), proxy=True) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("HTTPS_PROXY", f"http://it:secret@127.0.0.1:{proxy.server_address[1]}")
        node = join(tmp_path / "a", server.invite("a", tmp_path))
        findings = list(check_connection(node.credentials()))
        proxy.shutdown()
    assert all(finding.passed and "secret" not in finding.words for finding in findings)
    assert proxy.asked[0].startswith("CONNECT fl.test:8443 ")
    assert "Basic aXQ6c2VjcmV0" in proxy.asked[0]
    assert "does not answer" in failures(check_connection(node.credentials()))["Proxy"]


@pytest.mark.parametrize(
    ("address", "no_proxy", "is_used"),
    [
        ("fl.example.org:1", "", True),
        ("fl.example.org:1", "other.org, .example.org", False),
        ("fl.example.org:1", "ample.org", True),
        ("fl.example.org:1", "*", False),
        ("10.1.2.3:1", "10.0.0.0/8", False),
        ("11.1.2.3:1", "10.0.0.0/8", True),
        ("localhost:1", "", False),
    ],
)
def test_no_proxy_exempts_names_and_networks(address, no_proxy, is_used, monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert proxy_for(address) == ("http://proxy.test:3128" if is_used else None)


def test_a_node_takes_the_backbone_from_a_folder_of_its_own(site, few_cells, tiny_backbone, tmp_path):
    site.enrol("abc", few_cells)
    node, researchers = site.nodes["a"], shutil.copytree(tiny_backbone, tmp_path / "at-the-server")
    node.keep_proposal(study := site.study(model__name=str(researchers), model__image_size=32))
    carried = researchers.rename(tmp_path / "carried")
    with pytest.raises(UserError, match="dopafed node backbone FOLDER"):
        approve(node, study.digest, None)
    assert keep_backbone(carried, node.backbones) == study.terms.model.backbone.sha256
    shutil.rmtree(carried)
    approve(node, study.digest, None)
    assert failures(check_machine(node)) == {}
    site.connect("a")
    assert key_of(site, "a", study).hospital == "a"
    next(node.backbones.glob("*/config.json")).write_text("{}")
    assert "not the one" in failures(check_machine(node))["Backbone"]
