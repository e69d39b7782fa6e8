"""The table of what one example can be: an image, an exam, a volume, a slide or a row. `model.per` names one.

An example is a bag of one or more instances, and a single image is a bag of one. The types differ in which rows make an
example, and in how its files are cut into instances. From there on, all take the same path: an input makes an array of
each instance, and a pooling joins those. Where limits, defaults or words differ too, the type supplies them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple, Protocol

from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.examples import Examples, HeaderOf, LabelledRow, Series, as_exams, as_images
from dopafed_common.data.input_columns import Covariate
from dopafed_common.data.instances import Cut, Files, Instance, InstanceSource, spread
from dopafed_common.data.limits import MAX_SLIDE_TILES
from dopafed_common.data.parallel import THREADS
from dopafed_common.data.read_options import NONE, ReadOptions
from dopafed_common.data.records import Layout
from dopafed_common.data.slide_sources import slides_or_tiles
from dopafed_common.data.sources import images_and_volumes, single_image, volumes_only
from dopafed_common.data.tissue import tiles_in_a_square
from dopafed_common.data.volume_instances import INSTANCES_OF_A_VOLUME
from dopafed_common.errors import UserError
from dopafed_common.schema import one_of

_AS_SHOWN = Cut()


class DatasetSize(Protocol):
    """Upper bounds on a dataset, whatever a study makes of it. A node's capacity has them."""

    files: int
    exams: int
    views: int
    slices: int


class Bounds(NamedTuple):
    """Upper bounds on a whole dataset, when it is read as examples of one type."""

    examples: int
    instances: int
    slices: int


class Wording(NamedTuple):
    """The words of `data check` that differ between the types."""

    pixels: str
    own_scale: str
    """What a CT is shown in if the study has no window."""
    share_an_image: str
    """The verb that comes before "the same image" for two examples."""


@dataclass(frozen=True, kw_only=True)
class ExampleType:
    """How a dataset's rows become examples, and how an example's files become instances."""

    name: str
    unit: Literal["image", "exam"]
    """What has one label, and what a study protects if there are no patient ids."""
    examples: Callable[[Sequence[LabelledRow], Layout, HeaderOf], Examples]
    """It makes the examples of some labelled rows."""
    sources: Callable[[Files, Cut], list[InstanceSource]]
    cut: Cut = _AS_SHOWN
    """A study replaces it by its own."""
    dimensions: Literal[2, 3]
    """The most dimensions in space that an example can have."""
    bounded_by: Callable[[DatasetSize, Cut], Bounds]
    max_at_once: int
    """How many examples may be decoded together. Two volumes at once could take too much memory."""
    for_scoring: Callable[[ReadOptions], ReadOptions]
    """It returns the options for reading data that is only scored. That protects nobody, and may need no ids."""
    wording: Wording
    description: str = ""
    """What a review says that the network is shown. A single image needs no such line."""
    image_size: int | None = None
    """This and the next two replace the defaults of a head on a backbone. bench/exams.py chose them."""
    clip: float | None = None
    layers: Literal["last", "mixed"] | None = None
    pooling: Literal["mean", "softmax"] = "mean"
    """How a head joins an example's instances by default."""
    max_instances: int = 256
    """The most instances that a bag holds by default."""
    regions: int = 0
    """How many regions of each volume a bag holds. bench/regions.py chose it."""
    has_images: bool = True
    """Without any, a model learns from its input columns alone."""
    suits_pixels: bool = True
    """Whether a network that trains on pixels can take such an example."""
    effort: Callable[[Cut], float] = lambda cut: 1.0
    """How many times longer it takes to decode an example with some cut than the catalogue reckons."""

    @property
    def threads(self) -> int:
        """Return how many threads may each decode an example."""
        return min(THREADS, self.max_at_once)

    @property
    def decoding_effort(self) -> float:
        """Return how many times longer it takes to decode an example than the catalogue reckons."""
        return self.effort(self.cut)

    def with_cut(self, cut: Cut) -> "ExampleType":
        """Return this type as a study with these declarations reads it."""
        return replace(self, cut=cut)

    def bounds(self, size: DatasetSize) -> Bounds:
        """Return the most examples, instances and slices that this type makes of a dataset."""
        return self.bounded_by(size, self.cut)

    def instance_sources(self, files: Files) -> list[InstanceSource]:
        """Sort one example's files into images, loops and volumes, or raise ImageError."""
        return self.sources(files, self.cut)

    def instances(self, files: Files, window: CtWindow | None, size: int, limit: int = 256) -> list[Instance]:
        """Decode up to `limit` of an example's instances, spread evenly, in a CT window and resized to `size`."""
        sources, instances = self.instance_sources(files), list[Instance]()
        *starts, total = itertools.accumulate((source.count for source in sources), initial=0)
        kept = spread(total, limit)
        for source, start in zip(sources, starts, strict=True):
            numbers = [number - start for number in kept if 0 <= number - start < source.count]
            if numbers:
                instances += source.stream(window, size, numbers)
        return instances


def _bounds_by_image(size: DatasetSize, cut: Cut) -> Bounds:
    return Bounds(examples=size.files, instances=size.files, slices=size.files)


def _bounds_by_exam(size: DatasetSize, cut: Cut) -> Bounds:
    return Bounds(examples=size.exams, instances=size.views, slices=size.slices)


def _bounds_by_volume(size: DatasetSize, cut: Cut) -> Bounds:
    """A catalogue counts a volume's means as its views."""
    regions = math.ceil(size.views / INSTANCES_OF_A_VOLUME) * cut.regions
    return Bounds(examples=size.exams, instances=size.views + regions, slices=size.slices)


def _effort_of_regions(cut: Cut) -> float:
    """An input rehearses the search for regions. This allows for measuring them, and for the first smoothing."""
    return 2.0 if cut.regions else 1.0


def _tiles_in_a_square(cut: Cut) -> float:
    return tiles_in_a_square(cut.tile_microns)


def _bounds_by_slide(size: DatasetSize, cut: Cut) -> Bounds:
    """A catalogue counts a slide's squares with tissue as its slices, and a ready tile as one."""
    tiles = min(math.ceil(size.slices * _tiles_in_a_square(cut)), size.exams * MAX_SLIDE_TILES)
    return Bounds(examples=size.exams, instances=tiles, slices=tiles)


def _with_patients(options: ReadOptions) -> ReadOptions:
    """Keep the patient ids, since exams may be numbered within each patient."""
    return options


IMAGE = ExampleType(
    name="image",
    unit="image",
    examples=as_images,
    sources=single_image,
    dimensions=2,
    bounded_by=_bounds_by_image,
    max_at_once=64,
    for_scoring=ReadOptions.without_patients,
    wording=Wording(pixels="pixels", own_scale="own window", share_an_image="are"),
)
EXAM = ExampleType(
    name="exam",
    unit="exam",
    examples=as_exams,
    sources=images_and_volumes,
    dimensions=3,
    bounded_by=_bounds_by_exam,
    max_at_once=1,
    for_scoring=_with_patients,
    wording=Wording(pixels="voxels", own_scale="own window, or a volume in its own range,", share_an_image="have"),
    description="each exam's images and volumes together, with one label. A volume is seen as its three means, which "
    "hide a small lesion",
    clip=0.5,
    layers="mixed",
)
VOLUME = replace(
    EXAM,
    name="volume",
    sources=volumes_only,
    description="each exam's volumes together, seen along their three axes, with one label",
    bounded_by=_bounds_by_volume,
    image_size=112,
    layers="last",
    pooling="softmax",
    regions=12,
    effort=_effort_of_regions,
)
SLIDE = ExampleType(
    name="slide",
    unit="exam",
    examples=as_exams,
    sources=slides_or_tiles,
    dimensions=2,
    bounded_by=_bounds_by_slide,
    max_at_once=1,
    for_scoring=_with_patients,
    wording=Wording(pixels="pixels", own_scale="own window", share_an_image="have"),
    description="the tiles with tissue of each slide or case together, with one label, and never a slide's label image",
    clip=0.5,
    layers="last",
    pooling="softmax",
    max_instances=2**16,
    suits_pixels=False,
    effort=_tiles_in_a_square,
)
ROW = ExampleType(
    name="row",
    unit="exam",
    examples=as_exams,
    sources=lambda files, cut: [],
    dimensions=2,
    bounded_by=lambda size, cut: Bounds(examples=size.exams, instances=0, slices=0),
    max_at_once=1,
    for_scoring=_with_patients,
    wording=EXAM.wording,
    description="each exam's columns, or each row's, with one label. No image is read",
    has_images=False,
    effort=lambda cut: 0.0,
)
EXAMPLE_TYPES = {example_type.name: example_type for example_type in (IMAGE, EXAM, VOLUME, SLIDE, ROW)}
ExampleTypeName = Annotated[str, one_of(EXAMPLE_TYPES)]


@dataclass(frozen=True)
class Scope:
    """What a study takes from a dataset."""

    per: ExampleType | None = None
    """None leaves the type to the data."""
    series: Series | None = None

    @property
    def covariates(self) -> tuple[Covariate, ...]:
        return self.per.cut.covariates if self.per else ()

    def reading(self, options: ReadOptions) -> ReadOptions:
        """Return the options with which a table is read for this: with its columns, and with no needless files."""
        if self.per and not self.per.has_images:
            options = options.model_copy(update={"file_column": NONE})
        return options.offering(one.name for one in self.covariates)


ANY, IMAGES = Scope(), Scope(IMAGE)


def example_type_named(name: str | None) -> ExampleType | None:
    """Return the type that `--per` names, or None if it was not given."""
    if name is None:
        return None
    if name not in EXAMPLE_TYPES:
        raise UserError(f"--per should be one of {', '.join(EXAMPLE_TYPES)} (found {name!r}).")
    return EXAMPLE_TYPES[name]
