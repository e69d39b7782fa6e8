"""The same two apps on a stock Flower SuperLink with SuperNodes, as docs/superlink.md describes."""

import json
from contextlib import closing
from pathlib import Path

from dopafed.tools.cells import CLASSES
from dopafed_client.consent.approval import add_dataset, approve
from dopafed_client.consent.review import review
from dopafed_client.home.folder import NodeHome
from dopafed_common.data.listing import read_listing
from programs import dopafed, eventually
from superlink import federation, submit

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
evaluation.share = 0.0
"""


def test_a_private_study_completes_and_says_whom_it_trusts(cells, tmp_path):
    lines = [dopafed("node", "init", name, "--home", tmp_path / name).stdout for name in NAMES]
    (tmp_path / "fingerprints.toml").write_text("".join(lines))
    (tmp_path / "study.toml").write_text(STUDY)
    homes, out = [NodeHome(tmp_path / name) for name in NAMES], tmp_path / "out"
    for home in homes:
        add_dataset(home, "cells", read_listing(cells), epsilon_cap=3.0, delta_cap=1e-5, unit=None, colluders=1)

    with federation(tmp_path, [f"dopafed-home='{tmp_path / name}'" for name in NAMES]):
        paths = f"study='{tmp_path}/study.toml' fingerprints='{tmp_path}/fingerprints.toml' out='{out}'"
        submit(tmp_path, APP, "--run-config", paths)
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
