"""Rare classes, and grades."""

import numpy as np
import pytest
import torch
from scipy.special import logit
from sklearn.metrics import cohen_kappa_score, confusion_matrix, roc_auc_score

from dopafed_client.boundary.cohort import Cohort
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.model import weights_of
from dopafed_common.privacy.integers import GRID
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.table import SINGLE_LABEL
from dopafed_common.tasks.task import PRIOR
from dopafed_server.stages.training import Training
from hand_made import (
    CLASSES,
    clipped,
    gradients_for,
    head,
    make_study,
    random_cohort,
    random_network,
    server_statistics,
    statistics_for,
    with_intruder,
)

BALANCED = head(8).model_copy(update={"balanced": True})


def rows(contribution, query=b""):
    contribution.take_query(query)
    return list(contribution.vectors(np.arange(contribution.size)))


def uneven(seed):
    random = np.random.default_rng(seed)
    labels = random.choice(3, 2000, p=[0.8, 0.15, 0.05])
    inputs = torch.tensor(2 + 1.2 * np.eye(8)[labels] + random.normal(size=(2000, 8))).float()
    groups, names = [[n] for n in range(2000)], list(map(str, range(2000)))
    return Cohort(torch.nn.functional.normalize(inputs), torch.tensor(labels), groups, names, names)


def recalls(balance):
    terms = make_study(model=BALANCED if balance else head(8), unit="image", rounds=60, bound=1.0)[0].terms
    terms = Terms.checked(dict(terms) | {"optimiser": dict(terms.optimiser) | {"balance": balance}}, "The study")
    cohort, unseen, state = uneven(0), uneven(1), {}
    counts, gradients = server_statistics(terms, state), gradients_for(cohort, terms, Machine())
    counts.absorb(1, np.concatenate(rows(statistics_for(cohort, terms))).sum(axis=0))
    training = Training(terms, terms.stages[1], state, counts, np.zeros((0, 8), np.float32))
    for number in range(1, 61):
        training.absorb(number, clipped(rows(gradients, training.query()), terms.stages[1]) / GRID)
    model = Classifier(terms.model, CLASSES, training.final_weights())
    probabilities = model.classify(unseen.inputs.numpy())
    return model.task.metrics.score(probabilities, unseen.labels.tolist(), CLASSES, "test").recall


@pytest.mark.parametrize("balance", ["weights", "thresholds"])
def test_balance_finds_the_rare_class(balance):
    plain, balanced = recalls(None), recalls(balance)
    assert plain["c"] < 0.25 < 0.55 < balanced["c"]
    assert np.mean(list(balanced.values())) > np.mean(list(plain.values())) + 0.1


def test_class_weights_scale_a_gradient_and_no_weight_lifts_it_past_the_bound():
    terms, cohort, network = (
        make_study(model=BALANCED)[0].terms,
        random_cohort(BALANCED, [1] * 30),
        random_network(BALANCED),
    )

    def blocks(weights, cohort=cohort):
        network.emphasis.copy_(torch.tensor(weights))
        return rows(gradients_for(cohort, terms, Machine()), weights_of(network))

    plain, weighted = (np.concatenate(blocks(weights)) for weights in ([1.0, 1, 1], [2.0, 0, 4]))
    assert np.allclose(weighted, plain * np.array([2, 0, 4])[cohort.labels, None])
    for huge in (1e6, -3e38):
        sums = [clipped(blocks([1, huge, 1], c), terms.stages[1]) for c in (cohort, with_intruder(cohort, 0.5, 3, 1))]
        assert np.linalg.norm(sums[1] - sums[0]) <= GRID + 6


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"training": {"balance": "weights"}, "multi_label": True}, 'only "thresholds"'),
        ({"ordered": True, "multi_label": True}, "findings have no order"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(values, words):
    with pytest.raises(UserError, match=words):
        Plan.checked(values, "The study")


def test_kappa_is_sklearns_and_its_margin_covers_the_noise():
    random, names, layout = np.random.default_rng(0), list("abcd"), SINGLE_LABEL.metrics.layout(4, 1)
    labels = random.choice(4, 1500, p=[0.5, 0.3, 0.15, 0.05])
    probabilities = np.exp(-((np.arange(4) - labels[:, None] - random.normal(size=(1500, 1))) ** 2))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    exact = SINGLE_LABEL.metrics.score(probabilities, labels.tolist(), names, "test", ordered=True)
    assert exact.kappa == pytest.approx(cohen_kappa_score(labels, probabilities.argmax(axis=1), weights="quadratic"))
    assert exact.confusion == confusion_matrix(labels, probabilities.argmax(axis=1)).tolist()
    assert np.mean([np.trapezoid(*np.array(c).T[::-1]) for c in exact.roc.values()]) == pytest.approx(
        exact.auc, abs=0.003
    )
    assert SINGLE_LABEL.metrics.score(probabilities, labels.tolist(), names, "test").kappa is None

    total = sum(map(layout.row, probabilities, labels))
    noisy = [layout.scores(total + random.normal(0, 3, layout.size), 3, names, True) for _ in range(400)]
    assert 0.92 < np.mean([abs(one.kappa.value - exact.kappa) <= one.kappa.margin for one in noisy]) < 0.98
    clear = layout.scores(total, 1e-9, names)
    # The curve joins the bins' ends with straight lines, so its area is that of ties within each bin.
    binned = np.digitize(logit(probabilities) - logit(0.25), layout.edges[0])
    assert [np.trapezoid(*np.array(c).T[::-1]) for c in clear.roc.values()] == pytest.approx(
        [roc_auc_score(labels == label, binned[:, label]) for label in range(4)], abs=1e-3
    )


def test_a_recalls_interval_is_wilsons():
    named = np.eye(2, dtype=bool)[[0] * 81 + [1] * 182]
    assert SINGLE_LABEL.metrics.score(named.astype(float), [0] * 263, ["a", "b"], "test").recall_interval == {
        "a": [0.2553, 0.3662]
    }


def test_a_class_that_the_noise_hides_counts_as_large_as_all_the_noise_that_the_server_sees():
    terms = make_study(hospitals=4, colluders=2, noise_multiplier=2.0, bound=1.0)[0].terms
    counts = server_statistics(terms, {}, rounds=2)
    for number in (1, 2):
        counts.absorb(number, np.array([96.0, 0, -5]))
    start = SINGLE_LABEL.objective.start(*counts._counts(), "weights")
    assert np.exp(start.buffers[PRIOR]) == pytest.approx([0.96, 0.02, 0.02])
