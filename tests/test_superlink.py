"""The same two apps on a stock Flower SuperLink with SuperNodes, as docs/superlink.md describes."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from dopafed.cells import CLASSES
from dopafed_client.consent.approval import add_dataset, approve
from dopafed_client.consent.review import review
from dopafed_client.node.home import NodeHome
from dopafed_common.data.listing import read_listing
from programs import dopafed, eventually, free_address

APP = Path(__file__).parents[1] / "deploy" / "flower-app"
NAMES = ["north", "south"]
WARNING = "ε holds only if its operator ships dopafed's"
STUDY = f"""
classes = {list(CLASSES)}
hospitals = {NAMES}
privacy.min_hospitals = 2
model.name = "cnn"
training.rounds = 1
training.sampling_rate = 1.0
evaluation.share = 0.0
"""


@contextmanager
def flower(program, *arguments, home):
    """One of Flower's own programs. It starts others, so all its descendants end with it."""
    home.mkdir(exist_ok=True)
    environment = os.environ | {
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with (home / "log").open("a") as log:
        process = subprocess.Popen([program, *map(str, arguments)], env=environment, stdout=log, stderr=log)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
        process.wait()


def accepts(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port_of(address))) == 0


def port_of(address):
    return int(address.rpartition(":")[2])


def test_a_private_study_completes_and_says_whom_it_trusts(cells, tmp_path):
    lines = [dopafed("node", "init", name, "--home", tmp_path / name).stdout for name in NAMES]
    (tmp_path / "fingerprints.toml").write_text("".join(lines))
    (tmp_path / "study.toml").write_text(STUDY)
    homes, link, out = [NodeHome(tmp_path / name) for name in NAMES], free_address(), tmp_path / "out"
    (tmp_path / "cli").mkdir()
    (tmp_path / "cli" / "config.toml").write_text(f'[superlink.test]\naddress = "{link}"\ninsecure = true\n')

    with ExitStack() as stack:
        options = "--insecure", "--host", "127.0.0.1", "--port"
        no_installs = "--disable-runtime-dependency-installation"
        stack.enter_context(flower("flower-superlink", *options, port_of(link), no_installs, home=tmp_path / "link"))
        eventually(lambda: accepts(link))
        for name, home in zip(NAMES, homes, strict=True):
            add_dataset(home, "cells", read_listing(cells), epsilon_cap=3.0, delta_cap=1e-5, unit=None, colluders=1)
            node = *options, port_of(free_address()), "--superlink", link
            config = "--node-config", f"dopafed-home='{tmp_path / name}'"
            stack.enter_context(flower("flower-supernode", *node, *config, home=tmp_path / f"{name}-flower"))
        paths = f"study='{tmp_path}/study.toml' fingerprints='{tmp_path}/fingerprints.toml' out='{out}'"
        with flower("flwr", "run", APP, "test", "--run-config", paths, home=tmp_path / "cli") as submission:
            assert submission.wait(120) == 0, (tmp_path / "cli" / "log").read_text()
        for home in homes:
            (study,) = eventually(home.proposals)
            assert WARNING in review(home)
            approve(home, study.digest, None)
        eventually(lambda: all((home.run_folder(study) / "result.json").exists() for home in homes), seconds=400)

    result = json.loads((out / "result.json").read_text())
    assert result["rounds"] == {"done": 4, "lost": 0}
    assert result["privacy"]["trusts_superlink"] is True
    assert 2.99 < result["privacy"]["epsilon"] <= 3
    for home in homes:
        assert WARNING in (home.run_folder(study) / "summary.txt").read_text()
        assert (home.run_folder(study) / "model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()
        with closing(home.ledger()) as ledger:
            assert ledger.accounts()[study.digest].releases == 4
