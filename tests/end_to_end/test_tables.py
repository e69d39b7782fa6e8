"""A task and a stage that exist only in this file go through a real study, once they are in their tables."""

import dataclasses
import subprocess
import sys
from contextlib import closing
from types import MappingProxyType

import numpy as np
import pytest
import torch
from dopafed_common.tasks.single_label import SingleLabel
from PIL import Image

from dopafed import UserError, load_image, load_model
from dopafed_client.contributions.table import OF_PATIENTS
from dopafed_common.inputs.kinds import Pixels
from dopafed_common.stages.table import STAGES, Recipe, StageKind
from dopafed_common.study.describe import describe
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Study
from dopafed_common.tasks.table import TASKS
from dopafed_server.stages.aggregation import AGGREGATORS
from hand_made import make_study
from lone_node import write_table

pytestmark = pytest.mark.usefixtures("seeded_noise")


class OneAgainstRest(SingleLabel):
    """An image has one class, and each class is learned as a question of its own."""

    name = "one against the rest"
    spelling = MappingProxyType({"task": "one-against-rest"})
    conflicts = MappingProxyType({"distillation": "distillation: is not for one against the rest"})
    link = "sigmoid"
    words = dataclasses.replace(SingleLabel.words, in_review="Questions", confusion="The likeliest of the questions")

    def probabilities(self, logits):
        return logits.sigmoid()

    def score(self, *arguments):
        scores = super().score(*arguments)
        return scores.model_copy(update={"source": f"{scores.source}, by question"})


class Brightness(StageKind):
    name = "brightness"

    def is_in(self, design):
        return design.trains

    def parts(self, design):
        return {"patients": 1, "brightness": 1}

    def inputs(self, design):
        return [Pixels(16, None)]

    def recipe(self, design, asked):
        return Recipe(rounds=2, bound=2**0.5, share=0.2)

    def contents(self, design):
        return "the images' mean brightness"

    def facts(self, design, share):
        return {"Brightness": f"measured with {share:.0%} of the budget"}


def brightness(terms, machine):
    return lambda query: lambda patient: patient.mean(lambda example: np.array([1, float(example.inputs[0].mean())]))


@pytest.fixture
def aggregators(monkeypatch):
    """Puts both in their tables, and collects the server's side of the stage."""
    made = []
    monkeypatch.setattr("dopafed_common.tasks.table.TASKS", [*TASKS, OneAgainstRest()])
    monkeypatch.setitem(STAGES, "brightness", Brightness())
    monkeypatch.setitem(OF_PATIENTS, "brightness", brightness)
    monkeypatch.setitem(AGGREGATORS, "brightness", lambda run, stage: made.append(run.repeated(stage)) or made[-1])
    return made


def write_tinted(folder, patients, seed):
    """Noise that is reddish or bluish, with one image for each patient."""
    random, rows = np.random.default_rng(seed), []
    folder.mkdir()
    for number in range(patients):
        pixels = random.integers(120, size=(16, 16, 3), dtype=np.uint8)
        pixels[..., 2 * (number % 2)] += 80
        Image.fromarray(pixels).save(folder / f"{number}.png")
        rows.append(f"{number}.png,{('red', 'blue')[number % 2]},p{number}")
    return write_table(folder, *rows)


def test_a_toy_task_and_a_toy_stage_run_through_a_study(site, tiny_backbone, aggregators, tmp_path):
    data, test = write_tinted(tmp_path / "data", 150, seed=0), write_tinted(tmp_path / "test", 60, seed=1)
    site.enrol("abc", data)
    settings = {"model__name": str(tiny_backbone), "model__image_size": 32, "data__test": str(test)}
    settings |= {"privacy__epsilon": 10.0, "evaluation__share": 0.1, "training__rounds": 30}
    job = site.job(task="one-against-rest", **settings)
    review = "\n".join(describe(job.study.terms))
    for words in ("Questions: ", "Brightness: measured with 20%", "2 sums of the images' mean brightness"):
        assert words in review
    site.approve(job.study)
    for name in "abc":
        site.connect(name)
    result = site.run(job)

    assert (result.task.name, result.rounds.done, result.test.source) == (OneAgainstRest.name, 39, "test, by question")
    assert 9.9 < result.privacy.epsilon <= 10
    assert result.test.auc > 0.9
    assert result.evaluation.patients > 30
    (total, noise), images = aggregators[0].mean(), sorted(data.glob("*.png"))
    assert total[0] == pytest.approx(450 - result.evaluation.patients, abs=40)
    assert total[1] / total[0] == pytest.approx(np.mean([load_image(path).mean() for path in images]), abs=noise / 50)

    node = site.nodes["a"]
    with closing(node.ledger()) as ledger:
        assert ledger.accounts()[job.study.digest].releases == 39
    folder = node.run_folder(job.study)
    model = load_model(folder)
    logits = model.network(torch.from_numpy(model.reader.read(images[:8])))
    assert np.allclose(model.predict(images[:8]), logits.sigmoid().detach(), rtol=1e-4, atol=0)
    assert "The likeliest of the questions" in (folder / "report.html").read_text()


def test_a_task_says_once_what_it_cannot_be_combined_with(aggregators):
    with pytest.raises(UserError, match="is not for one against the rest"):
        Plan.checked({"task": "one-against-rest", "distillation": {}}, "The plan")


def test_a_study_cannot_name_what_is_not_in_the_tables():
    with pytest.raises(UserError, match="has no task 'one-against-rest'"):
        Plan.checked({"task": "one-against-rest"}, "The plan")
    document = make_study()[0].document
    with pytest.raises(UserError, match="stages: they do not match"):
        Study.read(document.replace(b'"statistics"', b'"brightness"'))


def test_the_tables_need_no_torch():
    tables = "tasks.table", "inputs.kinds", "models.families", "models.spec", "stages.table"
    code = "; ".join(["import sys", *(f"import dopafed_common.{name}" for name in tables), "print(*sys.modules)"])
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "dopafed_common.stages.table" in imported
    assert "torch" not in imported
