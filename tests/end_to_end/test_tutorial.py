"""The tutorial's files, commands and quoted output, read from that page and run in its order."""

import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

import pytest

from programs import HUNG, dopafed, eventually, free_address, running

pytestmark = pytest.mark.usefixtures("seeded_noise")

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
ADDRESS = "localhost:8443"


class Reader:
    """Follows the page, and waits wherever the page tells a person to wait."""

    def __init__(self, folder, terminals):
        self.folder, self.terminals = folder, terminals
        self.placeholders = {ADDRESS: free_address()}
        self.server, self.nodes, self.logs = None, [], []
        self.printed = ""
        """By the latest block of commands."""

    def follow(self, language, block):
        if language == "sh":
            self.printed = "".join(self.enter_all(block.splitlines()))
            if "node approve" in block:
                assert self.server.wait(HUNG) == 0, self.logs[0].read_text()
        elif language == "text":
            assert block.strip() in self.printed
        else:
            name = re.match(r"# (\S+)\n", block)
            assert name, f"A {language} block should start with a comment that names its file."
            (self.folder / name[1]).write_text(block, encoding="utf-8")

    def enter_all(self, commands):
        """The hospitals take each of their steps side by side, as they would on their own machines."""
        for step, same in groupby(commands, key=lambda command: command.split()[1:3]):
            with ThreadPoolExecutor(3 if step[0] == "node" and step[1] != "run" else 1) as pool:
                yield from pool.map(self.enter, same)

    def enter(self, command):
        program, *arguments = (self.placeholders.get(word, word) for word in shlex.split(command))
        arguments = [str(next(self.folder.glob(word))) if "*" in word else word for word in arguments]
        if program == "python":
            subprocess.run([sys.executable, *arguments], cwd=self.folder, check=True, timeout=HUNG)
            return ""
        assert program == "dopafed"
        match arguments:
            case ["server", "run", *_]:
                self.server, log = self.open_terminal(arguments)
                wait_until_it_says("Listening", self.server, log)
                return ""
            case ["node", "run", *_]:
                self.nodes.append(self.open_terminal(arguments))
                return ""
            case [*before, ">", file]:
                (self.folder / file).write_text(dopafed(*before, cwd=self.folder).stdout)
                return ""
            case ["node", "review", *_]:
                for node, log in self.nodes:
                    wait_until_it_says("is proposed", node, log)
        printed = dopafed(*arguments, cwd=self.folder).stdout
        if digest := re.search(r"node approve ([0-9a-f]{64})", printed):
            self.placeholders["DIGEST"] = digest[1]
        return printed

    def open_terminal(self, arguments):
        self.logs.append(log := self.folder / f"terminal-{len(self.logs) + 2}.log")
        return self.terminals.enter_context(running(*arguments, log=log, cwd=self.folder)), log


def wait_until_it_says(words, process, log):
    eventually(lambda: words in log.read_text(errors="replace") or process.poll() is not None)
    assert process.poll() is None, log.read_text()


def test_the_tutorial_leads_from_a_simulation_to_a_finished_study(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with ExitStack() as terminals:
        reader = Reader(tmp_path, terminals)
        for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", PAGE.read_text(encoding="utf-8")):
            reader.follow(language, block)

    assert not any("Traceback" in log.read_text() for log in reader.logs)
    for made in (
        "sheet.png",
        "runs/pilot/report.html",
        "runs/north-own/report.html",
        "runs/spots/report.html",
        "runs/spots/model.safetensors",
    ):
        assert (tmp_path / made).is_file()
    result = json.loads((tmp_path / "runs/spots/result.json").read_bytes())
    assert result["digest"] == reader.placeholders["DIGEST"]
    assert result["evaluation"]["accuracy"]["interval"]
    own = json.loads((tmp_path / "runs/pilot/own-models.json").read_bytes())["hospitals"]
    assert list(own) == ["north", "east", "south"]
    assert f"{own['south']['adapted']:.1%}" in (tmp_path / "runs/pilot/report.html").read_text().split("own-models")[1]
    copies = [json.loads(path.read_bytes()) for path in tmp_path.glob("homes/*/node/runs/*/result.json")]
    assert copies == [result] * 3
