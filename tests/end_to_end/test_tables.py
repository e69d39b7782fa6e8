"""A task and a stage that exist only in this file go through a real study, once they are in their tables.

The task is a small survival model. Its label is two columns, its outputs are not its classes, and its scores are new.
"""

import csv
import io
import subprocess
import sys
from contextlib import closing
from types import MappingProxyType

import numpy as np
import pytest
import torch
from PIL import Image

from dopafed import UserError, adapt, check_data, evaluate, load_image, load_model
from dopafed_client.contributions.table import OF_PATIENTS
from dopafed_common.data.meanings import Meanings, Unclear
from dopafed_common.inference.prediction import write_predictions
from dopafed_common.inputs.kinds import Pixels
from dopafed_common.schema import Document
from dopafed_common.stages.table import STAGES, Recipe, StageKind
from dopafed_common.study.describe import describe
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Study
from dopafed_common.tasks.exact_scoring import ratio
from dopafed_common.tasks.private_scoring import estimate_of, share_of
from dopafed_common.tasks.scores import Exact, ExactScores, Figure, Measure, Noisy, NoisyScores, Plot
from dopafed_common.tasks.table import TASKS, TaskKind
from dopafed_common.tasks.task import Answer, CountsLayout, Labels, Metrics, Objective, Predictor, Task, TaskWords
from dopafed_server.stages.aggregation import AGGREGATORS
from hand_made import make_study
from lone_node import write_table

pytestmark = pytest.mark.usefixtures("seeded_noise")


YEARS = 4


class TimeAndEvent(Meanings):
    """A label is two cells: the last year in which the patient was seen, and whether they relapsed in it."""

    def __init__(self):
        super().__init__({}, None, multi_label=False)

    def own_columns(self, header, path):
        return [header.index("year"), header.index("relapsed")]

    def is_class(self, column):
        return column in ("year", "relapsed")

    def class_in_columns(self, columns, cells):
        year, relapsed = (cells[columns.index(name)] for name in ("year", "relapsed"))
        if year not in map(str, range(YEARS)) or relapsed not in ("0", "1"):
            raise Unclear("has no year and event")
        return f"{year} {relapsed}"


class RelapseLabels(Labels):
    default_classes = ("relapse",)

    def problem(self, classes):
        return "classes: should be the name of the one event" if len(classes) != 1 else None

    def meanings(self, reading, classes, is_workbook):
        return TimeAndEvent()

    def targets(self, records, classes, source):
        return [tuple(map(int, record.label.split())) for record in records]

    def blank(self, classes):
        return np.array([0, 0])

    def columns(self, records, classes, source):
        return [["year", "relapsed"], *(record.label.split() for record in records)]


class Hazards(Objective):
    """The study has one class, and the network a hazard for each year."""

    def outputs(self, classes):
        return YEARS

    def output_targets(self, target, outputs):
        year, relapsed = target
        return np.select([np.arange(outputs) < year, np.arange(outputs) == year], [0.0, relapsed], np.nan)


class Curve(Predictor):
    def values(self, probabilities):
        return (1 - probabilities).cumprod(-1)

    def columns(self, classes):
        return [f"free after {year + 1}" for year in range(YEARS)]

    def answer(self, outputs, classes):
        free = self.values(outputs).tolist()
        return Answer("high risk" if free[0] < 0.5 else "low risk", dict(zip(self.columns(classes), free, strict=True)))


class RelapseScores(ExactScores):
    measures = MappingProxyType({"c_index": Measure("C-index", ".3f"), "first_year": Measure("First year", ".1%")})

    c_index: Exact = None
    first_year: Exact = None
    """The share of patients for whom the model is right about the first year."""
    mean_curve: list[float]

    def remarks(self):
        return "Pairs count if one relapsed first."

    def plots(self):
        return [Plot("Free of relapse", "Year", "Share", YEARS, 1, {"mean": list(enumerate(self.mean_curve, 1))})]


class NoisyRelapseScores(NoisyScores):
    measures = RelapseScores.measures
    exact = RelapseScores

    first_year: Noisy = None


def is_right(hazards, targets):
    return (hazards[..., 0] > 0.5) == (targets == [0, 1]).all(axis=-1)


class RightAndWrong(CountsLayout):
    size = 2

    def row(self, outcome, target):
        return np.eye(2)[int(is_right(outcome, target))]

    def typical(self, patients):
        return patients * np.array([0.2, 0.8])

    def scores(self, total, noise, classes, ordered=False, levels=None):
        estimate = estimate_of([share_of(total[1], total.sum(), noise**2, noise**2)])
        return NoisyRelapseScores(patients=float(total.sum()), first_year=estimate and Figure(**dict(estimate)))


class RelapseMetrics(Metrics):
    exact, noisy = RelapseScores, NoisyRelapseScores

    def layout(self, classes, models, buffers=None):
        return RightAndWrong()

    def score(self, outcomes, targets, classes, source, ordered=False):
        found = self.weighted_scores(outcomes, np.array(targets), np.ones((1, len(targets))))
        known = {key: float(value) for key, (value,) in found.items()}
        curve = Curve().values(outcomes).mean(axis=0).tolist()
        return RelapseScores(source=source, images=len(targets), mean_curve=curve, **known)

    def weighted_scores(self, outcomes, targets, weights):
        (years, relapsed), risks = targets.T, outcomes[:, 0]
        pairs = (years[:, None] < years) * relapsed[:, None]
        right, every = (((weights @ some) * weights).sum(axis=1) for some in (pairs * (risks[:, None] > risks), pairs))
        first_year = weights @ is_right(outcomes, targets) / weights.sum(axis=1)
        return {"c_index": ratio(right, every), "first_year": first_year}


RELAPSE = Task(
    name="relapse",
    spelling={"task": "relapse"},
    labels=RelapseLabels(),
    objective=Hazards(),
    metrics=RelapseMetrics(),
    predictor=Curve(),
    words=TaskWords("Events", lambda classes: {"Event": classes[0]}, "The share that is free after each year."),
    conflicts={"distillation": "distillation: is not for relapses"},
)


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
    monkeypatch.setitem(TASKS, "relapse", TaskKind(Document, lambda keys: RELAPSE))
    monkeypatch.setitem(STAGES, "brightness", Brightness())
    monkeypatch.setitem(OF_PATIENTS, "brightness", brightness)
    monkeypatch.setitem(AGGREGATORS, "brightness", lambda run, stage: made.append(run.repeated(stage)) or made[-1])
    return made


def write_tinted(folder, patients, seed):
    """One image of noise for each patient. It is reddish if they relapsed at once, and bluish if they stayed free."""
    random, rows = np.random.default_rng(seed), []
    folder.mkdir()
    for number in range(patients):
        pixels = random.integers(120, size=(16, 16, 3), dtype=np.uint8)
        pixels[..., 2 * (number % 2)] += 80
        Image.fromarray(pixels).save(folder / f"{number}.png")
        rows.append(f"{number}.png,{('0,1', '2,0', '0,1', '3,0')[number % 4]},p{number}")
    return write_table(folder, *rows, header="file,year,relapsed,patient")


def test_a_toy_task_and_a_toy_stage_run_through_a_study(site, tiny_backbone, aggregators, tmp_path):
    data, test = write_tinted(tmp_path / "data", 150, seed=0), write_tinted(tmp_path / "test", 60, seed=1)
    site.enrol("abc", data, task="relapse")
    settings = {"model__name": str(tiny_backbone), "model__image_size": 32, "data__test": str(test)}
    settings |= {"privacy__epsilon": 10.0, "evaluation__share": 0.1, "training__rounds": 30}
    job = site.job(task="relapse", **settings)
    review = "\n".join(describe(job.study.terms))
    for words in ("Event: relapse", "Brightness: measured with 20%", "2 sums of the images' mean brightness"):
        assert words in review
    site.approve(job.study)
    for name in "abc":
        site.connect(name)
    result = site.run(job)

    assert (result.task.name, result.rounds.done, result.test.source) == ("relapse", 38, "test")
    assert 9.9 < result.privacy.epsilon <= 10
    assert result.test.intervals["c_index"][0] > 0.9
    assert result.evaluation.first_year.value > 0.8
    assert result.evaluation.patients > 30
    (total, noise), images = aggregators[0].mean(), sorted(data.glob("*.png"))
    assert total[0] == pytest.approx(450 - result.evaluation.patients, abs=40)
    assert total[1] / total[0] == pytest.approx(np.mean([load_image(path).mean() for path in images]), abs=noise / 50)

    node = site.nodes["a"]
    with closing(node.ledger()) as ledger:
        assert ledger.accounts()[job.study.digest].releases == 38
    folder = node.run_folder(job.study)
    model = load_model(folder)
    logits = model.network(torch.from_numpy(model.reader.read(images[:8])))
    assert np.allclose(model.predict(images[:8]), (1 - logits.sigmoid()).cumprod(1).detach(), rtol=1e-4, atol=0)
    page = (folder / "report.html").read_text()
    for words in (
        "C-index",
        "Free of relapse",
        "Pairs count if one relapsed first.",
        "The noise alone moves first year",
    ):
        assert words in page

    output = io.StringIO()
    write_predictions(model, [data / "0.png", data / "1.png"], output, always_answer=True)
    header, *rows = csv.reader(output.getvalue().splitlines())
    assert header == ["file", "label", *(f"free after {year}" for year in (1, 2, 3, 4)), "warning"]
    assert [row[1] for row in rows] == ["high risk", "low risk"]
    assert evaluate(folder, test, progress=False)["c_index"] == pytest.approx(result.test.c_index)
    assert check_data(test, task="relapse", progress=False)["problems"] == []
    adapted = adapt(folder, test, out=tmp_path / "own", progress=False)
    assert adapted["verdict"]["measure"] == "c_index"
    assert load_model(tmp_path / "own").predict(images[:2]).shape == (2, YEARS)


def test_a_task_says_once_what_it_cannot_be_combined_with(aggregators):
    with pytest.raises(UserError, match="is not for relapses"):
        Plan.checked({"task": "relapse", "distillation": {}}, "The plan")


def test_a_study_cannot_name_what_is_not_in_the_tables():
    with pytest.raises(UserError, match="has no task 'relapse'"):
        Plan.checked({"task": "relapse"}, "The plan")
    document = make_study()[0].document
    with pytest.raises(UserError, match="stages: they do not match"):
        Study.read(document.replace(b'"statistics"', b'"brightness"'))


def test_the_tables_need_no_torch():
    tables = "tasks.table", "inputs.kinds", "models.families", "models.spec", "stages.table"
    code = "; ".join(["import sys", *(f"import dopafed_common.{name}" for name in tables), "print(*sys.modules)"])
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "dopafed_common.stages.table" in imported
    assert "torch" not in imported
