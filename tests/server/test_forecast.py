"""`study plan`, beyond its warnings."""

import json

import pytest

from dopafed import UserError, plan_study
from programs import in_process


@pytest.fixture
def study(tmp_path, tiny_backbone):
    def written(text=""):
        start = 'classes = ["a", "b", "c"]\nordered = true\nhospitals = ["w", "x", "y", "z"]'
        (tmp_path / "study.toml").write_text(f"{start}\nmodel.name = '{tiny_backbone}'\nmodel.image_size = 32\n{text}")
        return tmp_path / "study.toml"

    return written


def test_the_words_and_the_json_give_the_same_cost_margins_and_patients(study):
    command = "study", "plan", study(), "--patients", 600
    found, words = json.loads(in_process(*command, "--json").out), in_process(*command).out
    assert found == plan_study(study(), patients=600)
    assert (found["training"]["patients"], found["evaluation"]["patients"]) == (480, 120)
    assert f"cost {100 * found['training']['cost']:.1f} points" in words
    assert list(found["evaluation"]["scores"]) == ["accuracy", "balanced_accuracy", "kappa", "auc", "recall"]
    assert f"± {found['evaluation']['scores']['auc']['margin']:.3f} from noise" in words
    assert f"{found['enough_patients']['evaluation']:,} to know accuracy" in words


def test_the_number_that_is_said_to_be_enough_is_enough_and_a_fifth_less_is_not(study):
    enough = plan_study(study())["enough_patients"]
    verdicts = [plan_study(study(), patients=round(share * enough["training"]))["training"] for share in (1.01, 0.8)]
    assert [one["verdict"] for one in verdicts] == ["enough", "costly"]
    scores = [plan_study(study(), patients=round(share * enough["evaluation"]))["evaluation"] for share in (1, 0.8)]
    assert scores[0]["scores"]["accuracy"]["with_sampling"] <= 0.05 < scores[1]["scores"]["accuracy"]["with_sampling"]


def test_a_smaller_budget_costs_more_and_too_few_patients_get_no_margin(study):
    wide, tight = (plan_study(study(f"privacy.epsilon = {epsilon}"), patients=300) for epsilon in (8.0, 0.1))
    assert wide["training"]["cost_range"][0] <= wide["training"]["cost"] < tight["training"]["cost"]
    assert (tight["training"]["verdict"], tight["evaluation"]["scores"]["accuracy"]) == ("too few", None)
    assert len(tight["warnings"]) == 2
    with pytest.raises(UserError, match="whole number"):
        plan_study(study(), patients=0)
