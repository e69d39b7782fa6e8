"""Whole simulations, with real processes."""

import csv
import hashlib
import io
import json
import os
import shutil
import signal
import socket
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

import dopafed as api
from dopafed.simulation import launcher
from dopafed.simulation.setup import lay_out
from dopafed.simulation.shares import share_out
from dopafed_client.home.folder import NodeHome
from dopafed_common.data.listing import read_listing
from dopafed_common.display import silent
from dopafed_common.inference.prediction import AttentionFolder
from dopafed_server.enrolment.home import ServerHome
from lone_node import examples_at
from programs import COLD_COMMAND, COMMAND, HUNG, dopafed, eventually, running
from warm_start import PROCESS_NAME

pytestmark = pytest.mark.usefixtures("seeded_noise")


def account(out, hospital):
    with closing(NodeHome(out / "simulation" / "hospitals" / hospital).ledger()) as ledger:
        return next(iter(ledger.accounts().values()), None)


def process_ids(out):
    return json.loads((out / "simulation" / "processes.json").read_text())


def is_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder / "runs" / "demo", dopafed("demo", cwd=folder)


def test_the_demo_learns_and_says_that_it_is_synthetic(demo):
    out, done = demo
    result = json.loads((out / "result.json").read_text())
    assert result["test"]["accuracy"] > 0.85
    assert result["student"]["test"]["accuracy"] > 0.85
    assert result["student"]["network"] == "gat-lite"
    assert (result["format"], result["hospitals"], result["rounds"]) == (3, 5, {"done": 68, "lost": 0})
    assert 2.97 < result["privacy"]["epsilon"] <= 3
    assert result["privacy"]["unit"] == "patient"
    assert result["digest"] == hashlib.sha256((out / "study.json").read_bytes()).hexdigest()
    assert set(result["seconds"]) == {"startup", "embedding", "training", "total"}
    for words in ("synthetic", "Balanced accuracy", "AUC", "1 hospital", "Joining paid at", "runs/demo/report.html"):
        assert words in done.stdout
    assert len([line for line in done.stdout.splitlines() if line]) <= 15
    for words in ("Recall", "Operating points", "Calibration", "server alone", "breaks the masks"):
        assert (words in done.stdout, words in (out / "report.html").read_text()) == (False, True)
    assert "Rounds: 68/68" in done.stderr


def test_every_hospital_has_its_own_process_patients_and_ledger_and_gets_the_model(demo):
    out, _ = demo
    homes = sorted((out / "simulation" / "hospitals").iterdir())
    assert len(set(process_ids(out).values())) == len(homes) + 1 == 6
    assert not any(map(is_running, process_ids(out).values()))
    patients = [{file.patient for file in examples_at(home)} for home in homes]
    assert not list(out.glob("simulation/hospitals/*/node/file-lists/*"))
    assert sum(map(len, patients)) == len(set.union(*patients)) > 1000
    for home in homes:
        assert (account(out, home.name).releases, account(out, home.name).closed) == (68, "finished")
        for name in ("model.safetensors", "student.safetensors"):
            (kept,) = home.glob(f"node/runs/*/{name}")
            assert kept.read_bytes() == (out / name).read_bytes()


def test_the_reports_of_the_server_and_the_hospitals_say_that_they_are_simulated(demo):
    reports = list((demo[0] / "simulation").rglob("report.html"))
    assert len(reports) == 6
    for report in reports:
        assert "was simulated" in report.read_text()
        assert "simulated hospitals" in report.with_name("summary.txt").read_text()
    assert sum("its own ledger</td>" in report.read_text() for report in reports) == 5


def test_predict_gives_the_apis_probabilities_as_text_cells(demo, cells, tmp_path):
    out, _ = demo
    records = read_listing(cells).records
    model = api.load_model(out)
    probabilities = model.predict([record.path for record in records])
    assert (
        np.mean([model.classes[place] == r.label for place, r in zip(probabilities.argmax(1), records, strict=True)])
        > 0.8
    )

    shutil.copy(records[0].path, tmp_path / "=1+1.png")
    (tmp_path / "bad.png").write_bytes(b"no picture")
    done = dopafed("predict", out, "bad.png", "=1+1.png", cells, "--always-answer", cwd=tmp_path, status=2)
    header, *rows = csv.reader(io.StringIO(done.stdout))
    assert header == ["file", "label", *model.classes, "warning"]
    assert np.mean([bool(row[-1]) for row in rows]) <= 0.03
    assert rows[0][0] == "'=1+1.png"
    assert np.allclose([[float(cell) for cell in row[2:-1]] for row in rows[1:]], probabilities, atol=1e-5)
    assert "bad.png is not" in done.stderr


def test_predict_asks_the_student_and_draws_its_attention(demo, tmp_path):
    out, _ = demo
    images = sorted((out / "synthetic-cells" / "images").iterdir())
    done = dopafed("predict", out, images[0].parent, images[0], "--attention", tmp_path / "looks")
    probabilities = [[float(cell) for cell in row[2:-1]] for row in list(csv.reader(io.StringIO(done.stdout)))[1:]]
    student = api.load_model(out, student=True)
    assert np.allclose(probabilities, student.predict([*images, images[0]]), atol=1e-5)
    assert not np.allclose(probabilities[:-1], api.load_model(out).predict(images), atol=1e-5)
    names = sorted(path.name for path in (tmp_path / "looks").iterdir())
    assert names == [f"{number:04}-{image.name}" for number, image in enumerate([*images, images[0]], 1)]
    assert Image.open(tmp_path / "looks" / names[0]).size == (768, 384)
    with pytest.raises(api.UserError, match="not an empty folder"):
        AttentionFolder(student, tmp_path / "looks")


def test_a_finished_run_is_not_overwritten(demo, cells):
    out, _ = demo
    before = (out / "model.safetensors").read_bytes()
    assert "not empty" in dopafed("simulate", cells, "--out", out, status=2).stderr
    assert (out / "model.safetensors").read_bytes() == before


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    """Classes that even a backbone with random weights tells apart. The public images' labels are wrong."""
    folder, random = tmp_path_factory.mktemp("tints"), np.random.default_rng(0)
    lines = ["file,label,site,split"]
    for number in range(700):
        label, split = number % 2, "train" if number < 500 else "test" if number < 600 else "public"
        pixels = random.normal((120 + 30 * label, 120, 150 - 30 * label), 20, (16, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
        lines.append(
            f"{number}.png,{'unheard-of' if split == 'public' else ('blue', 'red')[label]},{number % 3},{split}"
        )
    (folder / "labels.csv").write_text("\n".join(lines))
    (folder / "no-pool.csv").write_text("\n".join(lines[:601]))
    return folder


@pytest.mark.parametrize(
    ("labels", "settings", "options"),
    [
        ("labels.csv", "model.components = 4", {"partition": "column:site", "colluders": 0}),
        ("no-pool.csv", "", {"partition": "dirichlet:0.01", "hospitals": 4}),
    ],
    ids=["public pool", "private mean"],
)
def test_a_head_learns_on_a_backbone(tints, tiny_backbone, tmp_path, labels, settings, options):
    study, out = tmp_path / "study.toml", tmp_path / "run"
    study.write_text(f"training.rounds = 30\n{settings}")
    result = api.simulate(
        tints / labels, out, study=study, model=str(tiny_backbone), image_size=32, progress=False, **options
    )
    assert result == json.loads((out / "result.json").read_text())
    assert result["classes"] == ["blue", "red"]
    assert result["test"]["accuracy"] > 0.9
    assert "This protects each image" in (out / "summary.txt").read_text()
    guesses = api.load_model(out).predict([tints / f"{number}.png" for number in range(500, 600)]).argmax(1)
    assert np.mean(guesses == np.arange(100) % 2) == result["test"]["accuracy"]
    assert result["student"] == {"test": None}
    with pytest.raises(api.UserError, match="has no student"):
        api.load_model(out, student=True)


def test_votes_alone_teach_a_patch_gat_even_when_each_hospital_has_one_class(tints, tiny_backbone, tmp_path):
    header, *lines = (tints / "labels.csv").read_text().splitlines()
    sites = [f"{line},{number % 4}" for number, line in enumerate(lines)]
    (tints / "wards.csv").write_text("\n".join([f"{header},ward", *sites]))
    flags = "--model", tiny_backbone, "--image-size", 32, "--partition", "column:ward", "--distill"
    done = dopafed("simulate", tints / "wards.csv", *flags, "--out", tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["test"], result["rounds"], result["student"]["images"]) == (None, {"done": 5, "lost": 0}, 100)
    assert result["student"]["test"]["accuracy"] > 0.9
    assert 2.99 < result["privacy"]["epsilon"] == account(tmp_path, "hospital-01").approval.epsilon <= 3
    assert "Student patch-gat" in done.stdout
    assert "Warning" not in done.stderr
    guesses = api.load_model(tmp_path).predict([tints / f"{number}.png" for number in range(500, 600)]).argmax(1)
    assert np.mean(guesses == np.arange(100) % 2) == result["student"]["test"]["accuracy"]


@contextmanager
def under_way(cells, tmp_path, hospitals, rounds, program=COMMAND):
    """A simulation that has done some rounds of training."""
    study, out, log = tmp_path / "study.toml", tmp_path / "run", tmp_path / "log"
    training = f"training = {{ rounds = {rounds}, sampling_rate = 1.0 }}"
    study.write_text("model = { name = 'cnn', image_size = 8 }\n" + training)
    flags = "--study", study, "--hospitals", hospitals, "--out", out
    with running("simulate", cells, *flags, log=log, command=program) as command:
        joined = out / "simulation" / "hospitals" / "hospital-02" / "node" / "node.json"
        eventually(lambda: joined.exists() and (spent := account(out, "hospital-02")) and spent.releases > 5)
        yield command, out, log
    assert "Traceback" not in log.read_text()


def test_a_hospital_killed_in_a_round_costs_that_round_and_no_privacy(few_cells, tmp_path):
    with under_way(few_cells, tmp_path, 4, 300, COLD_COMMAND) as (command, out, log):
        victim = process_ids(out)["hospital-02"]
        # Stopped first, so that the kill surely falls within a round and not between two.
        os.kill(victim, signal.SIGSTOP)
        with pytest.raises(psutil.TimeoutExpired):
            psutil.Process(command.pid).wait(2)
        os.kill(victim, signal.SIGKILL)
        assert command.wait(HUNG) == 0
    result = json.loads((out / "result.json").read_text())
    assert result["rounds"] == {"done": 302, "lost": 1}
    assert result["history"][-1]["hospitals"] == ["hospital-01", "hospital-03", "hospital-04"]
    survivor = account(out, "hospital-01")
    assert survivor.releases == 303
    assert survivor.approval.epsilon == result["privacy"]["epsilon"] <= 3
    assert "hospital-02 was ended by SIGKILL" in log.read_text()


@pytest.mark.parametrize(
    ("target", "sent", "status", "words"),
    [
        ("command", signal.SIGINT, 130, "Interrupted"),
        ("command", signal.SIGKILL, -signal.SIGKILL, ""),
        ("the server", signal.SIGKILL, 1, "The server was ended by SIGKILL"),
        ("hospital-01", signal.SIGKILL, 1, "fewer than the 3 hospitals"),
    ],
)
def test_a_run_that_is_cut_short_leaves_no_process_and_says_why(few_cells, tmp_path, target, sent, status, words):
    with under_way(few_cells, tmp_path, 3, 100_000) as (command, out, log):
        descendants = psutil.Process(command.pid).children(recursive=True)
        family = [process.pid for process in descendants if process.name() != PROCESS_NAME]
        assert set(process_ids(out).values()) < set(family)
        os.kill(process_ids(out).get(target, command.pid), sent)
        assert command.wait(60) == status
        eventually(lambda: not any(map(is_running, family)), seconds=30 if status < 0 else 0)
    assert words in log.read_text()
    assert not (out / "result.json").exists()


def test_a_mistake_found_by_the_server_is_told_and_the_command_can_be_repeated(few_cells, tmp_path):
    (tmp_path / "empty").mkdir()
    for _ in range(2):
        done = dopafed(
            "simulate", few_cells, "--model", "empty", "--hospitals", 3, "--out", "run", cwd=tmp_path, status=2
        )
        assert "lacks config.json" in done.stderr
    assert (tmp_path / "run" / "simulation-unfinished-1" / "processes.log").exists()


def test_the_server_reports_its_mistake_before_any_hospital_can_lose_its_connection(few_cells, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    shared = share_out(few_cells, None, 3, "iid", {"model.name": str(tmp_path / "empty")})
    setup = lay_out(tmp_path / "run", shared, tmp_path, "cpu", "test")
    host, _, port = ServerHome(tmp_path / "run").settings.listen.rpartition(":")
    reports = []

    def send(kind, text):
        with socket.create_connection((host, port)):
            reports.append((kind, "lacks config.json" in text))

    monkeypatch.setattr(os, "_exit", sys.exit)
    with pytest.raises(SystemExit):
        launcher._server(tmp_path / "run", setup, SimpleNamespace(send=send, progress=silent))
    assert reports == [("mistake", True)]
