import csv
import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from torch.nn.utils import parameters_to_vector

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.runs import run_methods
from dopafed.simulation.comparison.training import METHODS, Setting, Trainer
from dopafed.simulation.demo import write_cells
from dopafed.simulation.shares import share_out
from dopafed_common.display import silent
from dopafed_common.models.classifier import Classifier
from dopafed_server.stages.training import Training
from hand_made import (
    CLASSES,
    CNN,
    head,
    make_hospitals,
    make_study,
    random_cohort,
    run_round,
    server_statistics,
    take_noise_out,
)
from programs import in_process

BY_KEY = {method.key: method for method in METHODS}
NO_POOL = np.zeros((0, 20), np.float32)


def weights_in(network):
    return parameters_to_vector(network.parameters()).detach().double().numpy()


class Quiet:
    """A generator without noise, which notes the deviations that it is asked for."""

    def __init__(self):
        self.deviations = []

    def normal(self, mean, deviation, size):
        self.deviations.append(deviation)
        return np.zeros(size)

    def random(self, size):
        return np.zeros(size)


def trained(key, cohort, terms, shares, setting=None, random=None):
    models = Trainer(cohort, terms, NO_POOL).models(terms, BY_KEY[key], setting or Setting(), shares, random or Quiet())
    return [weights_in(model.network) for model in models]


@pytest.mark.parametrize("model", [head(), CNN], ids=["head", "cnn"])
def test_without_noise_dopafed_here_is_what_the_hospitals_releases_train(model, tmp_path, monkeypatch):
    take_noise_out(monkeypatch)
    study, identities = make_study(model=model, rounds=4, bound=1.0)
    terms, cohort, state = study.terms, random_cohort(model, [1, 3, 2] * 5), {}
    shares = [cohort.only({place for group in cohort.groups[n::3] for place in group}) for n in range(3)]
    hospitals = make_hospitals(tmp_path, study, identities, shares)
    statistics = server_statistics(terms, state, terms.stages[0].rounds)
    training = Training(terms, terms.stages[1], state, statistics, NO_POOL)
    for name, learner in (("statistics", statistics), ("training", training)):
        for number in range(1, 5):
            learner.absorb(number, run_round(hospitals, number, learner.query(), name) / 2**24)
    expected = weights_in(Classifier(model, CLASSES, training.final_weights()).network)
    assert np.allclose(trained("dopafed", cohort, terms, np.split(np.arange(15), 3))[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("key", "variance"),
    [("dopafed", 4 / 3), ("central-dp", 1), ("parallel-dp", 4), ("central", 0), ("federated", 0), ("alone", 0)],
)
def test_each_method_has_its_own_noise_in_every_sum(key, variance):
    terms, random = make_study(4, head(), rounds=10, bound=0.5, noise_multiplier=2.0)[0].terms, Quiet()
    shares = [*np.split(np.arange(9), 3), np.arange(0)]
    models = trained(key, random_cohort(head(), [1] * 9), terms, shares, Setting(clip=3, local_steps=5), random)
    assert np.sum(np.square(random.deviations)) == pytest.approx(variance * (10 * 1**2 + 10 * 3**2))
    assert len(models) == (3 if key == "alone" else 1)


def test_averaging_after_every_step_is_central_training_and_local_steps_are_not():
    terms, cohort = make_study(model=head())[0].terms, random_cohort(head(), [1] * 30)
    shares = np.split(np.argsort(cohort.labels.numpy()), [4, 20])
    (central,), (every,), (fifth,) = (
        trained(key, cohort, terms, shares, Setting(step=0.1, local_steps=steps))
        for key, steps in (("central", 1), ("federated", 1), ("federated", 5))
    )
    assert np.allclose(every, central, atol=1e-5)
    assert not np.allclose(fifth, central, atol=1e-2)


def test_the_test_split_has_no_say_in_the_settings(tiny_backbone, tmp_path):
    cells = write_cells(tmp_path / "cells", patients=50, images_each=2)
    changes = {"model.name": str(tiny_backbone), "model.image_size": 32, "training.rounds": 5}
    compared = ComparisonData.of(share_out(cells, None, 3, "dirichlet:0.3", changes), tmp_path, "cpu", silent)
    flipped = replace(compared, test=replace(compared.test, targets=[1 - target for target in compared.test.targets]))
    first, second = (run_methods(one, [3.0], 1, True, 5, silent) for one in (compared, flipped))
    assert [row.setting for row in first] == [row.setting for row in second]
    assert len({(row.setting.step, row.setting.clip, row.setting.rounds) for row in first}) > 1
    assert [row.runs[0]["accuracy"] for row in first] == pytest.approx([1 - row.runs[0]["accuracy"] for row in second])
    fold = compared.validation(0)
    assert 2 * sum(map(len, fold.shares)) + len(fold.targets) == len(compared.cohort.inputs)


def test_the_command_writes_a_table_and_a_plot(cells, tmp_path):
    (tmp_path / "study.toml").write_text(
        'model = { name = "cnn", image_size = 8 }\ntraining = { rounds = 2, sampling_rate = 1.0 }'
    )
    command = "compare", cells, "--study", tmp_path / "study.toml", "--out", tmp_path, "--hospitals", 3, "--no-tuning"
    assert "privacy.epsilon" in in_process(*command, "--epsilon", "1,0", status=2).err
    done = in_process(*command, "--epsilon", "8,1", "--runs", 2)
    results = json.loads((tmp_path / "comparison.json").read_text())["results"]
    assert [(row["method"], row["epsilon"]) for row in results[:3]] == [
        ("dopafed", 1),
        ("dopafed", 8),
        ("central-dp", 1),
    ]
    lines = list(csv.DictReader((tmp_path / "comparison.csv").read_text().splitlines()))
    assert [float(line["accuracy"]) for line in lines] == [run["accuracy"] for row in results for run in row["runs"]]
    assert f"{100 * results[1]['accuracy']:.1f} ±" in done.out.splitlines()[4].split("|")[3]
    words = [element.text for element in ElementTree.parse(tmp_path / "comparison.svg").iter()]
    assert {method.name for method in METHODS} <= set(words)
    assert ["own_models" in row for row in results[:3]] == [True, True, False]
    assert f"| {results[1]['own_models']['hospitals']['hospital-03']['adapted']:.1%}" in done.out.splitlines()[-2]
    assert "No ε covers them" in done.err
    assert "already holds" in in_process(*command, status=2).err
