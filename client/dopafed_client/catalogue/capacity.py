"""A dataset's capacity: rough upper bounds on its size, by which a node paces itself and reserves room."""

from collections import Counter
from collections.abc import Sequence

from dopafed_client.boundary.pacing import MIN_CAPACITY, Capacity
from dopafed_client.boundary.pseudonyms import keyed_hash
from dopafed_client.catalogue.stored import CataloguedImage, by_unit
from dopafed_common.data.instances import FRAMES_OF_A_LOOP, INSTANCES_OF_A_VOLUME


def capacity_of(images: Sequence[CataloguedImage], key: bytes) -> Capacity:
    """Return the capacity of a catalogue with these images. `key` is the node's secret for its patients."""
    exams = [[images[place] for place in places] for places in by_unit(images, "exam")]
    sizes = {
        "files": len(images),
        "exams": len(exams),
        "views": sum(map(_max_instances, exams)),
        "slices": sum(image.slices for image in images),
        "milliseconds": 1000 * sum(image.seconds for image in images),
    }
    return Capacity(**{name: rough_bound(size, name, key) for name, size in sizes.items()})


def rough_bound(size: float, name: str, key: bytes) -> int:
    """Return a power of two that `size` does not exceed.

    Each power serves up to a secret point in its last quarter, which stays the same from one study to the next. So a
    patient changes the result with a probability of at most four times their share of it.
    """
    bound = MIN_CAPACITY
    while True:
        secret = int(keyed_hash(key, "capacity", f"{name} {bound}"), 16) / 2**128
        if size <= bound * (1 - secret / 4):
            return bound
        bound *= 2


def _max_instances(exam: Sequence[CataloguedImage]) -> int:
    """Return the most instances of an exam. The files of a series are one volume."""
    in_series, others = Counter[str](), 0
    for image in exam:
        if image.header and image.header.is_slice and image.slices == 1:
            in_series[image.header.series] += 1
        else:
            others += min(image.slices, FRAMES_OF_A_LOOP)
    return others + sum(INSTANCES_OF_A_VOLUME if count > 1 else 1 for count in in_series.values())
