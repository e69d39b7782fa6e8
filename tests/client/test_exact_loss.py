"""The exact loss, and a head's per-sample gradients, against torch's own cross-entropy under stock Opacus."""

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from torch.nn import functional

from dopafed_client.boundary.batches import ExactCrossEntropy, HeadSource
from dopafed_common.models.model import weights_of
from dopafed_common.privacy.integers import Products
from hand_made import head, make_study, random_cohort, random_network


def per_sample_gradients(layer, inputs, loss_of):
    """Return the loss, and what stock Opacus makes of it for the weights of a stock linear layer."""
    opacus = GradSampleModule(layer, loss_reduction="sum")
    loss = loss_of(opacus(inputs))
    loss.backward()
    gradients = layer.weight.grad_sample
    opacus.to_standard_module()
    return loss.detach(), gradients


@pytest.mark.parametrize("case", ["classes", "weighted classes", "findings"])
def test_the_loss_and_its_per_sample_gradients_are_torchs(case):
    random = np.random.default_rng(0)
    inputs, layer = torch.tensor(random.normal(size=(30, 7))), torch.nn.Linear(7, 3, dtype=torch.float64)
    class_weights = np.float32([0.5, 1, 4]) if case == "weighted classes" else None
    labels = random.integers(3, size=30)
    link, targets = "softmax", np.eye(3)[labels]
    if case == "findings":
        link, targets = "sigmoid", random.choice([0, 1, np.nan], (30, 3))

    def plain(logits):
        if case == "findings":
            known = torch.tensor(~np.isnan(targets))
            truth = torch.tensor(targets)[known]
            return functional.binary_cross_entropy_with_logits(logits[known], truth, reduction="sum")
        weights = None if class_weights is None else torch.tensor(class_weights).double()
        return functional.cross_entropy(logits, torch.tensor(labels), weights, reduction="sum")

    def exact(logits):
        return ExactCrossEntropy.apply(logits, targets, link, class_weights)

    found, expected = (
        per_sample_gradients(layer, inputs, lambda logits, loss=loss: 3 * loss(logits)) for loss in (exact, plain)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("unit", ["image", "patient"])
def test_a_heads_vectors_are_stock_opacus_per_sample_gradients(unit):
    model = head().model_copy(update={"balanced": True})
    cohort, network = random_cohort(model, [1] * 30), random_network(model)
    source = HeadSource(cohort, make_study(model=model, unit=unit)[0].terms)
    source.take_query(weights_of(network))
    (found,) = source.vectors(np.arange(30))
    if isinstance(found, Products):
        found = np.einsum("nk,nd->nkd", *found).reshape(30, -1)

    def plain(logits):
        weights = torch.tensor(network.class_weights)
        return functional.cross_entropy(network.with_prior(logits), cohort.labels, weights, reduction="sum")

    _, expected = per_sample_gradients(network.linear, network.inputs(cohort.inputs), plain)
    assert np.abs(expected.numpy()).max() > 0.01
    assert np.allclose(found, expected.flatten(1), atol=1e-6)
