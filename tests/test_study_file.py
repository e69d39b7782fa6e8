import re

import pytest

from dopafed_common.errors import UserError
from dopafed_common.models.inputs import Machine
from dopafed_common.study.file import read_plan, template
from dopafed_server.forecast import forecast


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
        ("training.noise_multiplier = 0", "training.noise_multiplier: unknown key"),
        ("privacy.colluders = 3\nprivacy.min_hospitals = 3", "min_hospitals (3) should be more than colluders"),
        ('hospitals = ["a", "b"]', "hospitals: there are 2"),
        ('classes = ["a", "A"]', "classes: names 'a' more than once"),
        ("model.width = 4", "width is for cnn"),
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
    plan = read(re.sub(r"(?m)^# (\w+ = )", r"\1", template("s", ["a", "b"], ["x", "y", "z"])))
    assert (plan.training.rounds, plan.data.test) == (100, str(tmp_path.resolve() / "test-images"))


def test_the_forecast_warns_of_too_few_patients(read):
    plan = read('classes = ["a", "b"]\nhospitals = ["w", "x", "y", "z"]\nmodel.name = "cnn"')
    assert "expect noise to dominate" in forecast(plan, 50, Machine())
    enough = forecast(plan, 5000, Machine())
    assert "Warning" not in enough
    assert "sends about 1.75 MB" in enough  # 150 rounds of 1,458 parameters, at eight bytes each.
