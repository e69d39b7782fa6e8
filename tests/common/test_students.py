"""The students' networks, and their attention."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch_geometric.nn import GATConv, global_mean_pool

from dopafed_common.errors import UserError
from dopafed_common.inference.prediction import AttentionFolder
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.model import weights_of
from dopafed_common.models.spec import PatchGatSpec, PixelsSpec
from dopafed_common.models.students.grid import GridGATConv, attend, attend_quickly
from dopafed_common.models.students.networks import build_student, fitted, probabilities
from dopafed_common.reports.overlays import beside_heat_map
from hand_made import CLASSES, head

PATCH_GAT = PatchGatSpec(image_size=8, backbone=head().backbone, features=10, grid=4)


def pixels(network, size=8):
    return PixelsSpec(network=network, image_size=size)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def grid_edges(side):
    places = [(row, column) for row in range(side) for column in range(side)]
    pairs = [(i, j) for i, a in enumerate(places) for j, b in enumerate(places) if np.abs(np.subtract(a, b)).sum() == 1]
    return torch.tensor(pairs).T


@pytest.mark.parametrize(("side", "heads"), [(2, 1), (5, 3)])
def test_shifts_give_gatconvs_own_output_and_gradients(side, heads):
    torch.manual_seed(0)
    layer = GridGATConv(6, 4, heads).double()
    layer.bias.data.normal_()
    nodes = torch.randn(side * side, 3, 6, dtype=torch.double, requires_grad=True)
    stock, quick = attend(layer, nodes, side)[0], attend_quickly(layer, nodes, side)
    torch.testing.assert_close(quick, stock)
    direction, leaves = torch.randn_like(stock), [nodes, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(output, leaves, direction) for output in (quick, stock)))


def test_the_papers_gat_is_three_stock_layers_and_a_mean():
    network, image = build_student(pixels("gat"), 2).eval(), torch.rand(1, 3, 8, 8)
    nodes = (4 * image[0] - 2).flatten(1).T
    for ours, stock in zip(network.layers, [GATConv(3, 32, 3), GATConv(96, 32), GATConv(32, 32)], strict=True):
        stock.load_state_dict(ours.state_dict())
        nodes = functional.elu(stock(nodes, grid_edges(8)))
    torch.testing.assert_close(network(image), network.linear(global_mean_pool(nodes, None)))


def test_the_papers_gat_drops_half_of_its_values_in_training():
    network = build_student(pixels("gat"), 2).train()
    first, second = (network._half_dropped(torch.ones(4000, 32)) for _ in range(2))
    assert set(first.unique().tolist()) == {0, 2}
    assert first.mean(dim=0).tolist() == pytest.approx([1] * 32, abs=0.08)
    assert (first == second).float().mean() == pytest.approx(0.5, abs=0.01)


def test_the_papers_gat_draws_its_line_between_classes_that_differ_faintly():
    """Dropout shifts the mean over the pixels by more than this difference."""
    labels = torch.arange(192) % 2
    images = 0.9 + 0.004 * labels.reshape(-1, 1, 1, 1) + 0.004 * torch.randn(192, 3, 8, 8, generator=seeded(0))
    network = fitted(pixels("gat"), images[:96], torch.eye(2)[labels[:96]], 2, seed=0)
    assert (probabilities(network, images[96:]).argmax(dim=1) == labels[96:]).float().mean() > 0.9


@pytest.mark.parametrize("count", [1, 5])
def test_the_papers_gat_answers_with_the_only_class_that_it_saw(count):
    images = torch.rand(count + 4, 3, 8, 8, generator=seeded(0))
    network = fitted(pixels("gat"), images[:count], torch.eye(3)[[1] * count], 1, seed=0)
    assert probabilities(network, images)[:, 1].min() > 0.9


def test_the_papers_cnn_has_its_shapes():
    shapes = [tuple(parameter.shape) for parameter in build_student(pixels("cnn", 32), 2).parameters()]
    assert shapes == [(32, 3, 3, 3), (32,), (2, 8192), (2,)]


def findings(spec, count, seed, size=1):
    """Faint noise with a spot, whose channel is the class. Also each spot's row and column."""
    generator = torch.Generator().manual_seed(seed)
    side = spec.grid if spec is PATCH_GAT else spec.image_size
    labels, places = torch.arange(count) % 3, torch.randint(side - size + 1, (count, 2), generator=generator)
    inputs = 0.5 + 0.02 * torch.randn(count, *spec.input.shape, generator=generator)
    for one, label, (row, column) in zip(inputs, labels, places, strict=True):
        if spec is PATCH_GAT:
            one[row * side + column, label] = 1
        else:
            one[label, row : row + size, column : column + size] = 1
    return inputs, labels, places


def trained(spec, size):
    inputs, labels, _ = findings(spec, 320, 0, size)
    return Classifier(spec, CLASSES, weights_of(fitted(spec, inputs, torch.eye(3)[labels], 12, seed=0)))


@pytest.mark.parametrize("spec", [pixels("cnn"), pixels("gat"), pixels("gat-lite"), PATCH_GAT], ids=lambda s: s.network)
def test_a_student_learns_three_classes_and_is_the_same_after_saving(spec, tmp_path):
    size = 1 if spec is PATCH_GAT else 3
    student, (inputs, labels, _) = trained(spec, size), findings(spec, 90, 1, size)
    answers = student.classify(inputs.numpy())
    assert np.mean(answers.argmax(axis=1) == labels.numpy()) > 0.9
    (tmp_path / "student").write_bytes(student.encoded())
    assert np.array_equal(Classifier.open(tmp_path / "student").classify(inputs.numpy()), answers)
    assert np.allclose(student.classify(inputs[5:6].numpy()), answers[5:6], atol=1e-5)
    if spec.network == "cnn":
        with pytest.raises(UserError, match="no attention"):
            AttentionFolder(student, tmp_path / "pictures")
    else:
        assert student.attention(inputs.numpy()).sum(axis=(1, 2)) == pytest.approx(np.ones(90), abs=1e-4)


@pytest.mark.parametrize("spec", [pixels("gat-lite"), PATCH_GAT], ids=lambda spec: spec.network)
def test_attention_falls_on_the_finding(spec):
    inputs, _, places = findings(spec, 60, 1)
    shares = trained(spec, 1).attention(inputs.numpy())
    peaks = np.array([np.unravel_index(grid.argmax(), grid.shape) for grid in shares])
    assert np.mean((peaks == places.numpy()).all(axis=1)) > 0.8


def test_the_picture_is_yellow_where_the_attention_is_and_plain_when_it_is_even():
    image, shares = np.full((30, 60, 3), 0.5, dtype=np.float32), np.full((4, 4), 1 / 16, dtype=np.float32)
    assert not np.ptp(np.asarray(beside_heat_map(image, shares)), axis=2).any()
    shares[0, 3], shares[3, 0] = 1 / 8, 0
    drawn = np.asarray(beside_heat_map(image, shares)).astype(int)
    assert drawn.shape == (192, 768, 3)
    rows, columns = np.nonzero(drawn[..., 0] - drawn[..., 2] > 100)
    assert (rows.max(), columns.min()) == (pytest.approx(48, abs=5), pytest.approx(384 + 288, abs=10))
