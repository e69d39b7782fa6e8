"""A new pooling or a new type of example is one object, which the reader and the bounds follow."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from dopafed_common.data.example_types import EXAM, IMAGE, Bounds
from dopafed_common.data.instances import Files
from dopafed_common.data.records import Exam
from dopafed_common.inputs.kinds import Pixels
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.pooling import MeanPooling, MosaicPooling, Pooling
from dopafed_common.inputs.reader import InputReader


class Padding(Pooling):
    """It keeps the bag, as a model needs if its own weights pool."""

    max_instances = 3

    def pool(self, instances):
        return np.stack([*instances, *[np.zeros_like(instances[0])] * (3 - len(instances))])

    def pooled_shape(self, instance_shape):
        return 3, *instance_shape


@pytest.fixture
def greys(tmp_path):
    """Six images of one colour each: 10, 20 and so on."""
    paths = tuple(tmp_path / f"{number}.png" for number in range(1, 7))
    for number, path in enumerate(paths, 1):
        Image.new("L", (8, 8), 10 * number).save(path)
    return paths


def levels(inputs):
    return np.rint(255 * inputs[..., 0, 0, 0]).tolist()


def test_a_pooling_decides_the_instances_the_shape_and_the_room(greys):
    kind = Pixels(8, None, per=EXAM, pooling=Padding())
    inputs = InputReader(kind, Machine()).read([Exam("large", greys), Exam("small", greys[:2])])
    assert levels(inputs) == [[20, 40, 60], [10, 20, 0]]
    assert kind.footprint(Bounds(examples=2, instances=8, slices=8)).memory == inputs.nbytes
    assert kind.blanks(2).shape == inputs.shape


def test_an_example_type_decides_the_cut(greys):
    last_two = replace(EXAM, sources=lambda files, cut: EXAM.instance_sources(files)[-2:])
    reader = InputReader(Pixels(8, None, per=last_two, pooling=MeanPooling()), Machine())
    assert levels(reader.read_one(Files(Exam("exam", greys)))) == 55


@pytest.mark.parametrize("pooling", [MeanPooling(), MosaicPooling()])
def test_a_single_image_is_a_bag_of_one(greys, pooling):
    image, exam = (
        InputReader(Pixels(8, None, per=per, pooling=pooling), Machine()).read(greys) for per in (IMAGE, EXAM)
    )
    assert levels(image) == [10, 20, 30, 40, 50, 60]
    assert np.array_equal(image, exam)


def test_an_example_without_instances_is_skipped_and_moves_no_other(greys):
    reader, skipped = InputReader(Pixels(8, None, per=EXAM), Machine()), {}
    inputs = reader.read([greys[0], Exam("empty", ()), greys[1]], skip=skipped.__setitem__)
    assert (levels(inputs), list(skipped)) == ([10, 0, 20], [1])
