"""The same two apps on a stock Flower SuperLink with SuperNodes, as docs/deployment.md describes."""

import json
from contextlib import closing
from pathlib import Path

import pytest

import warm_start
from dopafed.simulation.demo import CLASSES, write_cells
from dopafed_client.consent.approval import approve
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.consent.review import review
from dopafed_client.home.folder import NodeHome
from dopafed_common.data.listing import read_listing
from dopafed_common.reports.folder import read_study
from programs import HUNG, dopafed, eventually
from short_sleeps import shorten_sleeps
from superlink import federation, submit

pytestmark = pytest.mark.usefixtures("seeded_noise")

APP = Path(__file__).parents[2] / "deploy" / "flower-app"
NAMES = ["north", "south"]
WARNING = "ε holds only if its operator ships dopafed's"
STUDY = f"""
classes = {list(CLASSES)}
hospitals = {NAMES}
privacy.min_hospitals = 2
model.name = "cnn"
training.rounds = 1
training.sampling_rate = 1.0
survey.share = 0.05
distillation = {{ share = 0.4, epochs = 1, rounds = 1 }}
data.public = "public/images"
"""


def test_a_study_with_every_stage_completes_and_says_whom_it_trusts(cells, tmp_path, monkeypatch):
    monkeypatch.setattr(warm_start, "preparations", [*warm_start.preparations, shorten_sleeps])
    lines = [dopafed("node", "init", name, "--home", tmp_path / name).stdout for name in NAMES]
    (tmp_path / "fingerprints.toml").write_text("".join(lines))
    (tmp_path / "study.toml").write_text(STUDY)
    write_cells(tmp_path / "public", 12, 1, seed=5)
    homes, out = [NodeHome(tmp_path / name) for name in NAMES], tmp_path / "out"
    for home in homes:
        add_dataset(home, "cells", read_listing(cells), epsilon_cap=3.0, delta_cap=1e-5, unit=None, colluders=1)

    with federation(tmp_path, [f"dopafed-home='{tmp_path / name}'" for name in NAMES]):
        paths = f"study='{tmp_path}/study.toml' fingerprints='{tmp_path}/fingerprints.toml' out='{out}'"
        submit(tmp_path, APP, "--run-config", paths)
        for home in homes:
            (study,) = eventually(home.proposals)
            assert WARNING in (words := review(home))
            assert words.index("runs on a Flower SuperLink") < words.index("No image")
            approve(home, study.digest, None)
        eventually(lambda: all((home.run_folder(study) / "result.json").exists() for home in homes), 2 * HUNG)

    result = json.loads((out / "result.json").read_text())
    stages = read_study(out).terms.stages
    assert [stage.name for stage in stages] == ["survey", "statistics", "training", "voting", "evaluation"]
    assert result["rounds"] == {"done": (rounds := sum(stage.rounds for stage in stages)), "lost": 0}
    assert all([result["survey"], result["evaluation"], result["student"]["evaluation"]])
    assert result["privacy"]["trusts_superlink"] is True
    assert 2.99 < result["privacy"]["epsilon"] <= 3
    for home in homes:
        assert WARNING in (home.run_folder(study) / "summary.txt").read_text()
        for name in "model.safetensors", "student.safetensors":
            assert (home.run_folder(study) / name).read_bytes() == (out / name).read_bytes()
        with closing(home.ledger()) as ledger:
            assert ledger.accounts()[study.digest].releases == rounds
