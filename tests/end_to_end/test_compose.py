"""The compose files' own commands and environment, as processes. Each volume is a folder."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from dopafed.simulation.trial import take_part
from dopafed_common.display import silent
from dopafed_common.errors import UserError
from dopafed_common.study.file import read_plan
from programs import COMMAND, HUNG, free_address
from shortcuts import default_rounds, everywhere

pytestmark = pytest.mark.usefixtures("seeded_noise")

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
HOSPITALS = [name for name in SERVICES if name not in ("setup", "server", "pacs")]


class Compose:
    def __init__(self, folder, **variables):
        self._folder, self._variables, self._address = folder, variables, free_address()

    def _expanded(self, text):
        """Compose's ${...} is the shell's."""
        return subprocess.check_output(["/bin/sh", "-c", f'printf %s "{text}"'], env=self._variables, text=True)

    def launch(self, name):
        service, mounts = SERVICES[name], {}
        for volume in service["volumes"]:
            if isinstance(volume, dict):
                assert volume["read_only"]
                mounts[volume["target"]] = ROOT / self._expanded(volume["source"])
            else:
                source, target = volume.split(":")
                mounts[target] = self._folder / source
                mounts[target].mkdir(exist_ok=True)

        def outside(text):
            text = self._expanded(text).replace("server:8443", self._address)
            if not text.startswith("/"):
                return text
            (target,) = (target for target in mounts if Path(text).is_relative_to(target))
            return str(mounts[target] / Path(text).relative_to(target))

        environment = os.environ | {key: outside(value) for key, value in service["environment"].items()}
        return {"args": [*COMMAND, *map(outside, service["command"])], "env": environment, "text": True}

    def set_up(self):
        done = subprocess.run(**self.launch("setup"), capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stderr


def test_up_runs_a_study_on_the_users_folder_and_every_service_ends(cells, tmp_path):
    compose = Compose(tmp_path, DOPAFED_DATA=str(cells), DOPAFED_MODEL="cnn")
    compose.set_up()
    assert "set up already" in compose.set_up()
    with ExitStack() as stack:
        stack.enter_context(everywhere(default_rounds, 20))
        processes = {}
        for name in ("server", *HOSPITALS):
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            processes[name] = stack.enter_context(subprocess.Popen(**compose.launch(name), stdout=log, stderr=log))
            stack.callback(processes[name].kill)
        for name, process in processes.items():
            assert process.wait(HUNG) == 0, (tmp_path / f"{name}.log").read_text()

    result = json.loads((tmp_path / "server" / "run" / "result.json").read_text())
    assert (result["hospitals"], result["rounds"]) == (3, {"done": 27, "lost": 0})
    assert "evaluation" in result
    images = [len(list((tmp_path / name / "data").glob("*.png"))) for name in HOSPITALS]
    assert sum(images) + result["test"]["images"] == 300
    for name in HOSPITALS:
        assert "finished, 27 of 27" in (tmp_path / f"{name}.log").read_text()


def test_without_a_folder_it_sets_up_the_demo(tmp_path):
    Compose(tmp_path).set_up()
    plan = read_plan(tmp_path / "server" / "study.toml")
    assert (plan.name, plan.model.name, plan.hospitals) == ("synthetic-demo", "cnn", HOSPITALS)
    assert 0 < plan.distillation.share < 1
    assert len(list(Path(plan.data.public).iterdir())) == 500


def test_a_real_node_is_never_run_as_a_trial(site, few_cells):
    site.enrol("a", few_cells)
    with pytest.raises(UserError, match="not a trial"):
        take_part(site.folder / "a", silent)


def test_a_single_node_has_its_data_read_only_and_opens_no_port():
    (node,) = yaml.safe_load((ROOT / "deploy" / "node.compose.yml").read_text())["services"].values()
    assert [volume["read_only"] for volume in node["volumes"] if isinstance(volume, dict)] == [True]
    assert (node["command"], node.get("ports")) == (["node", "run"], None)
