"""Bags that reach the network unpooled, and the head that pools them by its own scores."""

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import dopafed as api
from dopafed_common.data.instances import Files
from dopafed_common.data.records import Exam
from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.bags import Bags
from dopafed_common.models.networks import build
from dopafed_common.models.spec import BagGatSpec
from dopafed_common.study.describe import facts
from dopafed_common.study.plan import Plan
from finished import random_classifier, write_finished
from hand_made import CNN, bag_head, head, make_study


def test_bags_of_any_size_are_read_back_and_erased_from_the_file(tmp_path):
    bags, made = Bags(4, 5, tmp_path), [np.full((size, 5), size, np.float32) for size in (3, 1, 7)]
    for place, bag in enumerate(made):
        bags[place] = bag
    assert [bag.tolist() for bag in bags[[2, 0]]] == [made[2].tolist(), made[0].tolist()]
    bags[1:].erase(1)
    assert [bag.sum() for bag in bags] == [45, 5, 0, 0]
    stored = bags._file._file
    stored.seek(0)
    assert set(np.frombuffer(stored.read(), np.float16).tolist()) == {3, 1, 0}


@pytest.mark.parametrize("components", [0, 4])
def test_a_bag_of_one_is_answered_as_by_a_plain_head(components):
    plain, pooling = build(head(components=components), 3), build(bag_head(components=components), 3)
    for tensor in plain.state_dict().values():
        tensor.normal_(generator=torch.Generator().manual_seed(0))
    pooling.load_state_dict(pooling.state_dict() | plain.state_dict())
    features = torch.rand(5, 20, generator=torch.Generator().manual_seed(1))
    assert torch.allclose(pooling(features[:, None]), plain(features), atol=1e-5)


def test_each_output_is_decided_by_its_own_instance_among_ten_thousand():
    network = build(bag_head(multi_label=True), 2)
    network.linear.weight.data[:, :2] = torch.eye(2)
    bag = torch.randn(1, 10_000, 20, generator=torch.Generator().manual_seed(0))
    bag[..., :2] *= 0.1
    without = network(bag)
    bag[0, 17], bag[0, 4242] = torch.eye(20)[:2]
    weights = network.pooling_weights(bag)[0]
    assert weights.argmax(dim=1).tolist() == [17, 4242]
    assert weights.amax(dim=1).min() > 0.99
    assert without.max() < 0.5 < 0.99 < network(bag).min()
    network.set_progress(0)
    assert torch.allclose(network.pooling_weights(bag), torch.tensor(1e-4))


@pytest.mark.parametrize("is_student", [False, True])
def test_an_export_pools_as_predict_does(is_student, tiny_backbone, tmp_path):
    spec = bag_head(48, backbone=find_backbone(str(tiny_backbone)).pin, image_size=32)
    run, random = write_finished(tmp_path / "run", spec), np.random.default_rng(0)
    if is_student:
        student = BagGatSpec(**spec.model_dump(exclude={"kind", "components", "bias", "sharpness"}))
        (run / "model.safetensors").write_bytes(random_classifier(student).encoded())
    paths = [tmp_path / f"{number}.png" for number in range(7)]
    for path in paths:
        Image.fromarray((random.random((16, 16, 3)) * random.random(3) * 255).astype(np.uint8)).save(path)
    api.export(run)
    model, session = api.load_model(run), onnxruntime.InferenceSession(run / "model.onnx")
    for exam in (paths[:1], paths):
        (theirs,) = session.run(None, {"pixels": model.pictures(exam)})
        assert theirs == pytest.approx(model.predict([exam]), abs=1e-4)
    files = Files(Exam("exam", tuple(paths)))
    weights = model.pooling_weights(model.read(files, model.decode(files)))
    assert weights.shape == (len(model.classes), 7)
    assert weights.sum(axis=1) == pytest.approx(1)


def test_a_review_says_what_a_fixed_pooling_costs():
    def pooling(model):
        return facts(make_study(model=model)[0].terms).get("Pooling", "")

    for model in (head(), CNN):
        assert not pooling(model)
        assert "small lesion is likely to be missed" in pooling(model.model_copy(update={"per": "volume"}))
    assert "one instance of an example can decide" in pooling(bag_head())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.per": "exam", "model.pooling": "softmax", "model.tune": "lora"}, "needs a frozen backbone"),
        ({"model.per": "slide", "model.name": "cnn"}, "a slide is too large"),
        ({"model.per": "slide", "distillation.student": "gat-lite"}, "a slide is too large"),
    ],
)
def test_settings_that_cannot_pool_are_refused(changes, words):
    with pytest.raises(UserError, match=words):
        Plan().changed(changes)
