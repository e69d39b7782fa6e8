"""Bags that reach the network unpooled, and the head that pools them by its own scores."""

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import dopafed as api
from dopafed_common.data.instances import Files
from dopafed_common.data.records import Exam
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.bags import Bags
from dopafed_common.models.networks import build
from dopafed_common.models.spec import BagHeadSpec
from finished import write_finished
from hand_made import head


def bag_head(features=20, **changes):
    fields = head(features).model_dump(exclude={"kind"}) | {"per": "exam", "max_instances": 256, "sharpness": 1.0}
    return BagHeadSpec.model_validate(fields | changes)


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
    pooling.load_state_dict(plain.state_dict())
    features = torch.rand(5, 20, generator=torch.Generator().manual_seed(1))
    assert torch.allclose(pooling(features[:, None]), plain(features), atol=1e-5)


def test_each_output_is_decided_by_its_own_instance_among_ten_thousand():
    network = build(bag_head(), 2)
    network.linear.weight.data[:, :2] = torch.eye(2)
    bag = torch.randn(1, 10_000, 20, generator=torch.Generator().manual_seed(0))
    bag[..., :2] *= 0.1
    without = network(bag)
    bag[0, 17], bag[0, 4242] = torch.eye(20)[:2]
    weights = network.pooling_weights(bag)[0]
    assert weights.argmax(dim=1).tolist() == [17, 4242]
    assert weights.amax(dim=1).min() > 0.99
    assert without.max() < 0.5 < 0.99 < network(bag).min()


def test_an_export_pools_as_predict_does(tiny_backbone, tmp_path):
    spec = bag_head(48, backbone=find_backbone(str(tiny_backbone)).pin, image_size=32)
    run, random = write_finished(tmp_path / "run", spec), np.random.default_rng(0)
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
