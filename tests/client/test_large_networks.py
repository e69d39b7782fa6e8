"""Each patient's gradient in SqueezeNet and in tuned backbones, and the networks that are refused."""

import copy
import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from torch.nn.functional import cross_entropy

from dopafed_client.boundary.batches import SlottedSource, takes_slots
from dopafed_client.boundary.vector_sources import vectors_of
from dopafed_client.contributions.gradients import views
from dopafed_common.errors import UserError
from dopafed_common.inputs import reader as inputs
from dopafed_common.inputs.machine import Machine, device_named
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import SqueezeNet, Tuned, build
from dopafed_common.models.spec import SqueezeNetSpec
from dopafed_common.models.tunable import LowRank
from dopafed_common.privacy.integers import GRID
from dopafed_common.stages.design import Augmentation
from dopafed_common.study.plan import Plan
from dopafed_server.planning.models import model_spec
from hand_made import (
    CLASSES,
    CNN,
    gradients_for,
    make_hospitals,
    make_study,
    random_cohort,
    run_round,
    take_noise_out,
    with_intruder,
)
from tiny_default import take_as_default

SQUEEZENET = SqueezeNetSpec(image_size=32, checkpoint=None)
TUNES = ["whole", "blocks", "lora"]


@functools.cache
def tuned(folder, tune, **settings):
    plan = Plan.checked({"model": {"name": str(folder), "image_size": 32, "tune": tune, **settings}}, "The plan")
    return model_spec(plan, 0, Machine())


def stirred(model):
    """A network in which no weight is zero, so that every one has a gradient."""
    torch.manual_seed(0)
    network = build(model, len(CLASSES))
    for weight in network.parameters():
        weight.data += 0.001 * torch.randn_like(weight)
    return network


def rows_of(cohort, network, model, device="cpu", **settings):
    gradients = gradients_for(cohort, make_study(model=model, **settings)[0].terms, Machine(device=device))
    gradients.take_query(weights_of(network))
    return np.concatenate([rows.copy() for rows in vectors_of(gradients, np.arange(gradients.size))])


def assert_close(found, expected, tolerance=1e-4):
    assert (np.linalg.norm(found - expected, axis=-1) < tolerance * np.linalg.norm(expected, axis=-1)).all()


@pytest.mark.parametrize(
    "device",
    ["auto", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))],
)
def test_squeezenets_gradients_are_opacus_own(device):
    cohort, network = random_cohort(SQUEEZENET, [1, 3, 2]), stirred(SQUEEZENET)
    private = GradSampleModule(copy.deepcopy(network), loss_reduction="sum")
    for layer in private.modules():  # Opacus reads a convolution's input as if its channels came first in memory.
        layer.register_forward_pre_hook(lambda _, given: given[0].contiguous())
    cross_entropy(private(cohort.inputs), cohort.labels, reduction="sum").backward()
    images = torch.cat([weight.grad_sample.flatten(1) for weight in private.parameters()], dim=1)
    expected = torch.stack([images[group].mean(dim=0) for group in cohort.groups]).numpy()
    assert_close(rows_of(cohort, network, SQUEEZENET, device), expected)


@pytest.mark.parametrize("name", ["squeezenet", "lora"])
def test_a_gpus_slots_give_each_patients_own_gradient_whoever_shares_the_batch(name, tiny_backbone):
    """Without a GPU, the same batches run on the processor."""
    model = SQUEEZENET if name == "squeezenet" else tuned(tiny_backbone, "lora")
    cohort, network = random_cohort(model, [1, 3, 2, 1]), stirred(model)

    def in_slots(cohort):
        source = SlottedSource(cohort, make_study(model=model)[0].terms, Machine(device="auto"))
        source.take_query(weights_of(network))
        return np.concatenate(list(source.vectors(np.arange(source.size))))

    before = in_slots(cohort)
    assert_close(before, rows_of(cohort, network, model))
    crowded = with_intruder(with_intruder(cohort, 30.0, 17, place=0), float("nan"), 16, place=2)
    assert np.array_equal(np.delete(in_slots(crowded), [0, 2], axis=0), before)


def test_only_networks_that_are_known_to_keep_rows_apart_fill_a_gpu(tiny_backbone, backbones, monkeypatch):
    take_as_default(tiny_backbone, monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def fills(model, device="cuda", **settings):
        return takes_slots(make_study(model=model, **settings)[0].terms, Machine(device=device))

    assert [fills(SQUEEZENET), fills(tuned(tiny_backbone, "lora"))] == [True, True]
    assert not any([fills(SQUEEZENET, "cpu"), fills(SQUEEZENET, views=2)])
    assert not any([fills(tuned(tiny_backbone, "whole")), fills(tuned(backbones("ViT"), "lora"))])


@pytest.mark.parametrize("tune", TUNES)
@pytest.mark.parametrize("architecture", ["ResNet", "EfficientNet", "ViT"])
def test_a_patients_gradient_does_not_depend_on_the_batch(backbones, architecture, tune):
    model = tuned(backbones(architecture), tune)
    cohort, network = random_cohort(model, [1, 3, 1]), stirred(model)
    before = rows_of(cohort, network, model, views=2)
    crowded = with_intruder(with_intruder(cohort, 30.0, 2, place=0), float("nan"), 1, place=2)
    assert np.array_equal(np.delete(rows_of(crowded, network, model, views=2), [0, 2], axis=0), before)
    assert np.isfinite(before).all()
    sizes = [weight.numel() for weight in network.parameters()]
    assert all(part.any() for part in np.split(before, np.cumsum(sizes)[:-1], axis=1)[-3:])


@pytest.mark.parametrize("architecture", ["ResNet", "EfficientNet"])
def test_batch_normalisation_is_a_fixed_affine_layer(backbones, architecture):
    """With the statistics of a batch, images would give other logits together than apart."""
    model = tuned(backbones(architecture), "whole")
    cohort, network = random_cohort(model, [4]), stirred(model).train()
    apart = torch.cat([network(image[None]) for image in cohort.inputs])
    assert_close(network(cohort.inputs).detach().numpy(), apart.detach().numpy(), 1e-3)
    layers = [layer for layer in network.embedding.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    assert layers
    assert not any(layer.training or layer.weight.requires_grad for layer in layers)


def test_the_settings_choose_what_is_trained(backbones):
    resnet, vit = backbones("ResNet"), backbones("ViT")
    assert {name.rpartition(".layer.")[0] for name in tuned(resnet, "blocks", blocks=1).trained} == {
        "encoder.stages.1.layers.1"
    }
    whole, last = tuned(vit, "whole"), tuned(vit, "blocks")
    assert "embeddings.cls_token" in whole.trained
    assert not any("pooler" in name for name in whole.trained)
    assert last.trained == whole.trained[-len(last.trained) :]
    assert last.trained_numbers == 2 * (4 * 24 * 25 + 2 * 24 * 32 + 32 + 24 + 4 * 24) + 2 * 24
    assert tuned(vit, "lora", blocks=1, rank=2).trained_numbers == 2 * (4 * 48 + 2 * 56)
    with pytest.raises(UserError, match=r"blocks is 4, but .* has 3"):
        tuned(vit, "blocks", blocks=4)
    with pytest.raises(UserError, match=r"lacks layers .* Install that version"):
        build(last.model_copy(update={"trained": ["renamed", *last.trained[1:]]}), 2)


@pytest.mark.parametrize("layer", [torch.nn.Linear(5, 7), torch.nn.Conv2d(3, 7, 3, stride=2, padding=2, dilation=2)])
def test_lora_adds_the_product_of_its_factors_to_the_weight(layer):
    addition, pixels, merged = LowRank(layer, 2), torch.rand(2, 3, 5, 5), copy.deepcopy(layer)
    assert torch.equal(addition.added(layer, (pixels,), layer(pixels)), layer(pixels))
    addition.up.data.normal_()
    merged.weight.data += (addition.up @ addition.down.flatten(1)).view_as(layer.weight)
    assert torch.allclose(addition.added(layer, (pixels,), layer(pixels)), merged(pixels), atol=1e-5)


def test_a_batch_has_a_few_views_of_one_example_and_its_size_changes_no_gradient(monkeypatch):
    cohort, network, seen = random_cohort(SQUEEZENET, [2, 1]), stirred(SQUEEZENET), []
    at_once, forward = rows_of(cohort, network, SQUEEZENET, views=6), SqueezeNet.forward
    monkeypatch.setattr("dopafed_client.contributions.gradients._PIXELS_AT_ONCE", {"cpu": 4 * 32**2})
    monkeypatch.setattr(SqueezeNet, "forward", lambda self, pixels: seen.append(len(pixels)) or forward(self, pixels))
    assert_close(rows_of(cohort, network, SQUEEZENET, views=6), at_once)
    assert seen == [4, 2] * 3


def test_views_are_averaged_and_then_clipped_once(tmp_path, monkeypatch):
    take_noise_out(monkeypatch)
    shown, network, cohort = [], stirred(CNN), random_cohort(CNN, [1])
    monkeypatch.setattr(
        "dopafed_client.contributions.gradients.views",
        lambda *given: [shown.append(v) or v for v in views(*given)],
    )
    study, identities = make_study(views=8, bound=1e-3)
    cohorts = [cohort, random_cohort(CNN, []), random_cohort(CNN, [])]
    total = run_round(make_hospitals(tmp_path, study, identities, cohorts), query=weights_of(network))

    assert len({view.numpy().tobytes() for view in shown}) > 2
    as_images = replace(cohort, inputs=torch.stack(shown), labels=cohort.labels.repeat(8), groups=[list(range(8))])
    assert isinstance(gradients_for(as_images, make_study()[0].terms, Machine()), SlottedSource)
    mean = rows_of(as_images, network, CNN)[0]
    assert_close(total / GRID, mean / np.linalg.norm(mean))


def test_a_view_is_mirrored_only_if_the_study_allows():
    ramp = torch.arange(16.0).expand(3, 16, 16)

    def slopes(flips):
        found = views(ramp, Augmentation(views=30, flips=flips), np.random.default_rng(0))
        return {int(view[0, 0, 8] - view[0, 0, 7]) for view in found}

    assert (slopes(True), slopes(False)) == ({1, -1}, {1})


def test_a_patient_on_whom_the_network_fails_counts_as_zero(backbones, monkeypatch, caplog):
    model = tuned(backbones("ViT"), "lora")
    cohort, network, forward = random_cohort(model, [1, 1]), stirred(model), Tuned.forward
    before = rows_of(cohort, network, model)
    monkeypatch.setattr(Tuned, "forward", lambda self, pixels: forward(self, pixels) + 0 * int(pixels.max()))
    after = rows_of(with_intruder(cohort, float("nan"), 1, place=1), network, model)
    assert np.array_equal(after, before)
    assert "counts as zero" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "words"),
    [("ViTMAE", "'vit_mae' is not one that dopafed allows"), ("Levit", r"\(levit\) cannot be tuned: it keeps")],
)
def test_a_backbone_that_cannot_be_trained_privately_is_refused_by_name(backbones, architecture, words):
    with pytest.raises(UserError, match=words):
        tuned(backbones(architecture), "whole")


def test_many_pictures_are_kept_in_a_file_that_has_no_name(cells, tmp_path, monkeypatch):
    paths = sorted((cells / "images").iterdir())[:5]
    in_memory = inputs.InputReader(SQUEEZENET.input, Machine(tmp_path)).read(paths)
    monkeypatch.setattr(inputs, "MAX_IN_MEMORY", in_memory.nbytes - 1)
    on_disk = inputs.InputReader(SQUEEZENET.input, Machine(tmp_path)).read(paths)
    assert (type(in_memory), type(on_disk), list(tmp_path.iterdir())) == (np.ndarray, np.memmap, [])
    assert np.array_equal(on_disk, in_memory)


@pytest.mark.parametrize("has_gpu", [False, True])
def test_auto_takes_a_gpu_where_there_is_one(has_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert (device_named("auto"), device_named("cpu")) == ("cuda" if has_gpu else "cpu", "cpu")
    with pytest.raises(UserError, match="cpu, cuda or auto"):
        device_named("gpu")
