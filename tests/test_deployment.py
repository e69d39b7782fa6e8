"""The commands of docs/deployment.md, each as its own process."""

import json
import re
import signal
from contextlib import ExitStack, closing

from dopafed.cells import CLASSES
from dopafed_client.node.home import NodeHome
from programs import dopafed, eventually, free_address, running

NAMES = ["north", "east", "south"]


def releases(home):
    with closing(NodeHome(home).ledger()) as ledger:
        return sum(account.releases for account in ledger.accounts().values())


def test_a_study_from_invitations_to_the_model_with_a_server_crash_on_the_way(cells, tmp_path):
    def command(*arguments, **options):
        return dopafed(*arguments, cwd=tmp_path, **options)

    def service(*arguments):
        return services.enter_context(running(*arguments, log=tmp_path / f"{arguments[-1]}.log", cwd=tmp_path))

    text = command("study", "new", "--classes", ",".join(CLASSES), "--hospitals", ",".join(NAMES)).stdout
    study = tmp_path / "study.toml"
    study.write_text(text.replace("facebook/dinov2-small", "cnn").replace("# rounds = 100", "rounds = 400"))
    assert "ε = 2.99" in command("study", "plan", "--patients", 450).stdout
    command("server", "init", "--address", free_address().replace("127.0.0.1", "localhost"), "--home", "hub")
    serve = ("server", "run", "study.toml", "--out", "out", "--home", "hub")

    with ExitStack() as services:
        server = service(*serve)
        eventually(lambda: "Listening" in (tmp_path / "hub.log").read_text())
        nodes = {}
        for name in NAMES:
            command("server", "invite", name, "--home", "hub")
            command("node", "join", f"{name}.invite", "--home", name)
            command("node", "add", "cells", cells, "--epsilon-cap", 4, "--home", name)
            nodes[name] = service("node", "run", "--home", name)
        for name in NAMES:
            eventually(lambda name=name: "is proposed" in (tmp_path / f"{name}.log").read_text())
            (digest,) = re.findall(r"node approve (\w+)", command("node", "review", "--home", name).stdout)
            assert releases(tmp_path / "north") == 0
            command("node", "approve", digest, "--home", name)

        eventually(lambda: releases(tmp_path / "north") > 10)
        server.kill()
        assert not (tmp_path / "out" / "result.json").exists()
        assert service(*serve).wait(250) == 0

        assert "already running" in command("node", "run", "--home", "north", status=2).stderr
        nodes["north"].send_signal(signal.SIGTERM)
        assert nodes["north"].wait(60) == 130

    result = json.loads((tmp_path / "out" / "result.json").read_text())
    assert (result["digest"], result["rounds"], result["test"]) == (digest, {"done": 402, "lost": 1}, None)
    assert "seconds" not in result
    for name in NAMES:
        (folder,) = (tmp_path / name / "node" / "runs").iterdir()
        assert json.loads((folder / "result.json").read_text()) == result
    assert "Left: ε = 1.00" in command("node", "ledger", "--home", "east").stdout

    study.write_text(study.read_text().replace("epsilon = 3.0", "epsilon = 1.0"))
    assert "other settings" in command(*serve, status=2).stderr
    assert not any("Traceback" in log.read_text() for log in tmp_path.glob("*.log"))
