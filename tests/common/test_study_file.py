import math
import re
import shutil

import numpy as np
import pytest
from dp_accounting import get_sigma_gaussian

from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.study.file import read_plan, template
from dopafed_common.study.plan import Plan
from dopafed_server.planning import forecast as forecasting
from dopafed_server.planning.forecast import in_words


def forecast(plan, patients, machine):
    terms = forecasting.planned_terms(plan, machine)
    return in_words(terms, forecasting.forecast(terms, patients))


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8"):
        (tmp_path / "study.toml").write_bytes(text.encode(encoding))
        return read_plan(tmp_path / "study.toml")

    return read_text


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "-inf", "true", '"3"'])
@pytest.mark.parametrize(
    "field",
    [
        "privacy.epsilon",
        "privacy.delta",
        "privacy.min_hospitals",
        "training.clip",
        "training.sampling_rate",
        "training.rounds",
    ],
)
def test_a_bad_privacy_setting_is_named(read, field, value):
    with pytest.raises(UserError, match=re.escape(f"{field}: ")):
        read(f"{field} = {value}")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("privacy.colluders = -1", "privacy.colluders: "),
        ("privacy.colluders = nan", "privacy.colluders: "),
        ("privacy.delta = 1", "privacy.delta: "),
        ("training.sampling_rate = 1.5", "training.sampling_rate: "),
        ('privacy.unit = "hospital"', "privacy.unit: "),
        ("privacy.epsilom = 1", "privacy.epsilom: unknown key; did you mean privacy.epsilon?"),
        ("epsilon = 1", "epsilon: unknown key; did you mean privacy.epsilon?"),
        ("training.noise_multiplier = 0", "training.noise_multiplier: should be greater than or equal to 0.01"),
        ("privacy.colluders = 3\nprivacy.min_hospitals = 3", "min_hospitals (3) should be more than colluders"),
        ('hospitals = ["a", "b"]', "hospitals: there are 2"),
        ('classes = ["a", "A"]', "classes: names 'a' more than once"),
        ("model.width = 4", "width is for cnn"),
        ("distillation.share = 0", "distillation.share: "),
        ("distillation.share = 0.999", "at most 0.95"),
        ("distillation.teachers = 0", "distillation.teachers: "),
        ("distillation.student = 'mlp'", "distillation.student: "),
        ("distillation.model_weight = 0.5", "needs a trained model"),
        ("distillation.image_size = 30", "multiple of 8"),
        ("distillation.treshold = 3", "did you mean distillation.threshold?"),
        ("format = 2\nfuture = 1", "Upgrade dopafed"),
        ('format = "1"', "format: should be 1"),
        ("name = study", "line 1"),
    ],
)
def test_a_mistake_is_named(read, text, words):
    with pytest.raises(UserError, match=re.escape(words)):
        read(text)


def test_every_problem_is_listed_at_once(read):
    with pytest.raises(UserError, match=r"(?s)privacy\.epsilon.*training\.rounds.*colour"):
        read("colour = 1\nprivacy.epsilon = 0\ntraining.rounds = 0")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_template_reads_back_however_it_is_saved(read, encoding):
    classes = ['a "b" \\', "ödem"]
    assert read(template("s", classes, ["x", "y", "z"]).replace("\n", "\r\n"), encoding).classes == classes


def test_the_templates_commented_settings_are_valid_and_paths_are_beside_the_file(read, tmp_path):
    def uncommented(keys, classes='["a", "b"]'):
        return read(
            re.sub(rf"(?m)^# (?={keys})", "", template("s", ["a", "b"], ["x", "y", "z"]).replace('["a", "b"]', classes))
        )

    number, outline = 'task = "reg|range =|measured_in =', 'task = "seg|mask_values =|codes ='
    columns = r"\[model.inputs|age = \{ range|sex = \{ categories"
    assert list(uncommented(columns).model.inputs) == ["age", "sex"]
    plan = uncommented(
        rf"(?!{number}|{outline}|{columns}|validate|start_from|series|\[survey|share = 1.0\n\n# The val)(\w+ = |\[)"
    )
    assert (plan.training.rounds, plan.data.test) == (100, str(tmp_path.resolve() / "test-images"))
    assert (plan.distillation.student, plan.evaluation.by) == ("patch-gat", "sex")
    assert uncommented(number, '["age"]').range == [0, 100]
    assert uncommented(outline, '["liver", "tumour"]').task.name == "segmentation"
    assert uncommented("start_from|series").training.start_from == str(tmp_path.resolve() / "runs" / "first")
    assert uncommented(r"\[evaluation|validate").validates == str(tmp_path.resolve() / "runs" / "first")
    assert not uncommented(r"\[survey|share = 1.0\n\n# The val").trains


def test_the_forecast_warns_of_too_few_patients(read):
    plan = read('classes = ["a", "b"]\nhospitals = ["w", "x", "y", "z"]\nmodel.name = "cnn"')
    assert "expect noise to dominate" in forecast(plan, 50, Machine())
    assert "Warning: 60 held-out patients" in forecast(plan, 300, Machine())
    assert "one is absent" in forecast(plan.changed({"privacy.min_hospitals": 4}), 5000, Machine())
    enough = forecast(plan, 5000, Machine())
    assert "Warning" not in enough
    assert "sends about 1.75 MB" in enough  # 150 rounds of 1,458 parameters, at eight bytes each.


@pytest.fixture
def distilling(read, cells):
    start = 'classes = ["a", "b"]\nhospitals = ["v", "w", "x", "y", "z"]\nmodel.name = "cnn"\n'
    return lambda text, public=cells / "images": read(f"{start}data.public = '{public}'\n{text}")


def test_the_forecast_warns_of_too_few_teachers(distilling):
    assert "Use more teachers" in forecast(distilling("distillation.teachers = 1"), None, Machine())
    assert "Find more patients" in forecast(distilling("[distillation]"), 20, Machine())
    enough = forecast(distilling("[distillation]"), 5000, Machine())
    assert "Expected share of correct labels: 99%" in enough
    assert "Warning" not in enough


def test_the_forecast_matches_a_count_of_noisy_labels(distilling):
    plan = distilling("distillation = { teachers = 12, smoothing = false }").changed({"classes": ["a", "b", "c"]})
    text = forecast(plan, None, Machine())
    noise = get_sigma_gaussian(3, 1e-5) * math.sqrt(2 * 300 * 5 / 4)
    totals = np.random.default_rng(0).normal((60, 0, 0), noise, (200_000, 3))
    assert float(re.search(r"noise of ([\d.]+) votes", text)[1]) == pytest.approx(noise, rel=0.005)
    stated = int(re.search(r"(\d+)% if they are unanimous", text)[1])
    assert stated == pytest.approx(100 * np.mean(totals.argmax(axis=1) == 0), abs=1)


def test_distillation_needs_a_public_pool_of_some_size(read, distilling, cells, tmp_path):
    with pytest.raises(UserError, match="needs public images"):
        forecast(read('classes = ["a", "b"]\nhospitals = ["x", "y", "z"]\n[distillation]'), None, Machine())
    (tmp_path / "pool").mkdir()
    for number in range(20):
        shutil.copy(cells / "images" / f"synthetic-000{number % 9}-0.png", tmp_path / "pool" / f"{number}.png")
    with pytest.raises(UserError, match="at least 10 different public images, and there are 9"):
        forecast(distilling("[distillation]", tmp_path / "pool"), None, Machine())


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({}, "merged"),
        ({"privacy.unit": "patient"}, "last"),
        ({"training.balance": "weights"}, "middle"),
        ({"distillation.share": 0.5}, "last"),
        ({"model.name": "another/backbone"}, "last"),
        ({"model.layers": "last"}, "last"),
    ],
)
def test_inner_layers_are_the_default_only_where_they_were_tried(changes, layers):
    assert Plan().changed({"privacy.unit": "image"} | changes).layers == layers
