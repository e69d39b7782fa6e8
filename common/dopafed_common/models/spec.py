"""Descriptions of the networks that a study can train or make.

They are data: a hospital builds the network itself, and each field has limits, since the server chooses it. A
description also says what its network takes as input, how many parameters it has, and what a review says of it. Its
`kind` tells the descriptions apart in a stored file.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dopafed_common.data.example_types import VOLUME
from dopafed_common.inputs.backbones.pin import LAYERS, BackbonePin, Layers
from dopafed_common.inputs.bags import HALF_BYTES, FeatureBags
from dopafed_common.inputs.covariates import Slots
from dopafed_common.inputs.kinds import Features, ImageSize, NoImages, Tokens
from dopafed_common.inputs.pooling import NoPooling
from dopafed_common.inputs.reader import FLOAT_BYTES, Input
from dopafed_common.inputs.region_bags import REGION_FEATURES, RegionBags, RegionPooling
from dopafed_common.models.families import ADDITIVE, SQUEEZENET, STUDENTS, Family
from dopafed_common.models.segmentation_spec import SegmentationSpec
from dopafed_common.models.spec_fields import ParameterGroup, Spec, TrainedSpec
from dopafed_common.schema import Hex32, Text, one_of
from dopafed_common.tasks.table import FINDINGS, SINGLE_LABEL
from dopafed_common.tasks.task import Task

MAX_RANK = 256
MAX_NUMBERS_IN_A_BAG = 2**26
# These three are for a review's estimates, and were measured on one core of an AMD EPYC.
_CACHE_OVERHEAD = 1.4
SECONDS_A_PIXEL = 3e-6
_SECONDS_A_FEATURE = 1e-8
FeatureCount = Annotated[int, Field(ge=1, le=65536)]
BagSize = Annotated[int, Field(ge=1, le=2**16)]
Width = Annotated[int, Field(ge=1, le=2048)]
ComponentCount = Annotated[int, Field(ge=0, le=4096)]
Gain = Annotated[float, Field(ge=1, le=1e5)]
PixelNetwork = Annotated[str, one_of([name for name, student in STUDENTS.items() if student.takes == "pixels"])]
PixelImageSize = Annotated[int, Field(ge=8, le=128, multiple_of=8)]
Grid = Annotated[int, Field(ge=2, le=16)]


class OnBackbone(TrainedSpec):
    """A linear head on a backbone's features."""

    backbone: BackbonePin
    features: FeatureCount
    components: ComponentCount
    """How many principal components of the public pool the head sees, or 0 for all features."""
    bias: Annotated[float, Field(ge=0, le=1)]
    """The bias is a constant feature of this size, so that it takes only a small part of each clipped gradient."""
    layers: Layers = "last"

    @property
    def facts(self) -> dict[str, str]:
        words = LAYERS[self.layers].words
        if words is None:
            return super().facts
        return super().facts | {"Features": words}

    @property
    def pin(self) -> BackbonePin:
        return self.backbone

    @property
    def words(self) -> str:
        return f"a linear head on {self.backbone.name}"

    @property
    def fixed_input(self) -> Input:
        return Features(self.image_size, self.ct_window, self.backbone, self.layers, self.features, per=self.example)

    @property
    def centred_features(self) -> int:
        return self.features

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"layers": self.layers, "components": self.components}

    def parameters(self, outputs: int) -> int:
        return outputs * ((self.components or self.features) + 1)


class HeadSpec(OnBackbone):
    """A head on a frozen backbone."""

    kind: Literal["head"] = "head"

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"pooling": "mean"}

    @property
    def input(self) -> Input:
        return self.fixed_input


class BagHeadSpec(OnBackbone):
    """A head on a frozen backbone, whose own scores pool the instances of each example."""

    takes_regions = True

    kind: Literal["bag-head"] = "bag-head"
    max_instances: BagSize
    sharpness: Annotated[float, Field(ge=0, le=10)]
    """How strongly the pooling favours the instances that score highest. With 0 they all count alike."""

    @model_validator(mode="after")
    def _bags_are_bounded(self) -> Self:
        _require_bounded_bags(self)
        return self

    @property
    def input(self) -> Input:
        return _feature_bags(self)

    @property
    def fixed_input(self) -> Input:
        return self.input

    @property
    def facts(self) -> dict[str, str]:
        """Add the disk and the time. They are for each instance, since a study knows nothing of a hospital's size."""
        size = _CACHE_OVERHEAD * FLOAT_BYTES * self.features + HALF_BYTES * self.features
        seconds = SECONDS_A_PIXEL * self.image_size**2
        facts = super().facts
        if self.regions:
            facts["Regions"] = (
                f"the size, shape and contrast of {self.regions} bright or dark blobs of each volume, beside its three "
                "means. They need no backbone, and the search takes about a second for each volume and channel. A "
                "small lesion that is not among them is missed"
            )
        return facts | {
            "Disk": f"about {size / 1e3:,.1f} kB for each image, region or tile, which is {size / 1e3:,.1f} GB for a "
            "million of them, such as 100 slides of 10,000 tiles. A node checks the room for its dataset's capacity",
            "Time": "each image or tile goes through the backbone once. With the default backbone a million "
            f"take about {seconds * 1e6 / 3600:,.1f} hours of one processor core, and far less on a GPU. They add "
            f"about {_SECONDS_A_FEATURE * self.features * 1e6:,.1f} seconds to each round",
        }

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"pooling": "softmax", "max_instances": self.max_instances}


def _feature_bags(spec: "BagHeadSpec | BagGatSpec") -> FeatureBags:
    fields = spec.image_size, spec.ct_window, spec.backbone, spec.layers, spec.features
    if spec.regions:
        return RegionBags(*fields, per=spec.example, pooling=RegionPooling(spec.max_instances))
    return FeatureBags(*fields, per=spec.example, pooling=NoPooling(spec.max_instances))


def _require_bounded_bags(spec: "BagHeadSpec | BagGatSpec") -> None:
    """Raise ValueError unless a network's examples are bags, of which one fits in any machine's memory."""
    if spec.example.unit != "exam":
        raise ValueError("soft-max pooling needs examples with several instances")
    if spec.regions and (spec.per != VOLUME.name or spec.features <= REGION_FEATURES):
        raise ValueError(f"regions need volumes, and more than {REGION_FEATURES} features")
    limit = MAX_NUMBERS_IN_A_BAG // spec.features
    if spec.max_instances > limit:
        raise ValueError(f"max_instances should be at most {limit:,} with this backbone")


class TunedSpec(OnBackbone):
    """A head that is trained together with some or all of its backbone."""

    kind: Literal["tuned"] = "tuned"
    blocks: Annotated[int, Field(ge=0)]
    """How many of the last blocks `trained` covers, or 0 for all of the backbone."""
    rank: Annotated[int, Field(ge=0, le=MAX_RANK)]
    """The rank of LoRA, or 0 if the backbone's own weights are trained."""
    gain: Gain
    """This multiplies the head's inputs, so that the head learns in steps that are small enough for the backbone."""
    trained: Annotated[list[Text], Field(min_length=1)]
    """The backbone's weights that are trained, or with LoRA its layers."""
    trained_numbers: Annotated[int, Field(ge=1)]
    transformers: Text
    """The version of transformers that gave those names."""

    @property
    def words(self) -> str:
        noun = "block" if self.blocks == 1 else "blocks"
        part = f"its last {self.blocks} {noun}" if self.blocks else "all of it"
        how = f" through LoRA of rank {self.rank}" if self.rank else ""
        return f"{super().words}, training {part}{how}"

    @property
    def gradient_scale(self) -> float:
        return self.gain

    @property
    def settings(self) -> dict[str, Any]:
        tune = "blocks" if self.blocks else "whole"
        return super().settings | {
            "tune": "lora" if self.rank else tune,
            "blocks": self.blocks or None,
            "rank": self.rank or None,
            "gain": self.gain,
        }

    @property
    def treats_rows_apart(self) -> bool:
        # Some other backbones fold an image's windows into the batch, which Opacus would take for so many images.
        return self.rank > 0 and self.backbone.is_default

    def parameters(self, outputs: int) -> int:
        return super().parameters(outputs) + self.trained_numbers


class SqueezeNetSpec(TrainedSpec):
    """SqueezeNet 1.1, trained whole."""

    kind: Literal["squeezenet"] = "squeezenet"
    image_size: Annotated[ImageSize, Field(ge=SQUEEZENET.min_image_size)]
    checkpoint: Hex32 | None
    """The hash of the server's file of first weights, or None if they are random."""

    @property
    def checkpoint_hash(self) -> str | None:
        return self.checkpoint

    @property
    def words(self) -> str:
        return f"SqueezeNet 1.1, trained whole from {'a checkpoint' if self.checkpoint else 'random weights'}"

    @property
    def treats_rows_apart(self) -> bool:
        return True

    def parameters(self, outputs: int) -> int:
        return 722_496 + outputs * 513


class CnnSpec(TrainedSpec):
    """A small convolutional network, trained whole."""

    kind: Literal["cnn"] = "cnn"
    width: Width

    @property
    def words(self) -> str:
        return "cnn, trained whole"

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"width": self.width}

    @property
    def treats_rows_apart(self) -> bool:
        return True

    def parameters(self, outputs: int) -> int:
        return self.width * (3 * 9 + 1) + 2 * self.width * (self.width * 9 + 1) + outputs * (4 * self.width + 1)


ImageSpec = HeadSpec | BagHeadSpec | CnnSpec | TunedSpec | SqueezeNetSpec

# A group's share of the squared bound follows the root of its size, which suits weights of equal worth. A column is
# taken to be worth more than a feature of an image, and any network on images counts as a head.
_WORTH_OF_IMAGES, _WORTH_OF_A_COLUMN, _WORTH_OF_A_BIAS = 28.0, 2.0, 0.5
_MAX_SHRINKAGE = 4.0
_BIAS_THRESHOLD = 1.25
"""Hardly any patient's errors are longer. So the biases are not clipped, and the answers are right on average."""
_BIAS_DRIFT, _LONGEST_BIAS_STEP = 0.12, 2.0


class AdditiveSpec(TrainedSpec):
    """A network on images, a linear layer on input columns, or both, with a bias for each output.

    Each of the three is clipped by itself, within the one bound, so none can crowd out another.
    """

    takes_regions = takes_columns = True

    kind: Literal["additive"] = "additive"
    images: Annotated[ImageSpec, Field(discriminator="kind")] | None
    """It gives scores, and knows nothing of the task but whether its classes are rivals."""

    @model_validator(mode="after")
    def _reads_as_its_images_do(self) -> Self:
        if self.example.has_images != (self.images is not None):
            raise ValueError("images: should be there for any type of example but a row")
        read = {"image_size": self.image_size, **self.what_is_read, "inputs": {}}
        if self.images and read != {"image_size": self.images.image_size, **self.images.what_is_read}:
            raise ValueError("images: should read examples as the whole model does")
        if self.images and (self.images.balanced or self.images.task.spelling != self.task_of_images(self.task)):
            raise ValueError("images: should have no task of their own")
        return self

    @staticmethod
    def task_of_images(task: Task) -> Mapping[str, Any]:
        """Return the spelling of the task that the network on images is given."""
        return (SINGLE_LABEL if task.objective.link == "softmax" else FINDINGS).spelling

    def scores(self, outputs: int) -> int:
        """Return how many scores the images and the columns each give."""
        return 1 if self.task.objective.shares_score else outputs

    def parameters(self, outputs: int) -> int:
        return sum(group.size for group in self.parameter_groups(outputs))

    def parameter_groups(self, outputs: int) -> list[ParameterGroup]:
        scores, slots = self.scores(outputs), len(Slots.of(self.example.cut.covariates).column)
        threshold = ADDITIVE.clip_by_patient if self.images else None
        steps = ADDITIVE.noise_drift, ADDITIVE.longest_step
        groups = [
            ParameterGroup(scores * slots, *steps, threshold=threshold, max_shrinkage=_MAX_SHRINKAGE),
            ParameterGroup(outputs, _BIAS_DRIFT, _LONGEST_BIAS_STEP, threshold=_BIAS_THRESHOLD),
        ]
        worths = [_WORTH_OF_A_COLUMN * len(self.inputs) ** 0.5, _WORTH_OF_A_BIAS * (outputs / scores) ** 0.5]
        if self.images:
            groups += self.images.parameter_groups(scores)
            worths.append(_WORTH_OF_IMAGES)
        pairs = zip(groups, worths, strict=True)
        return [group._replace(part=(worth / sum(worths)) ** 0.5) for group, worth in pairs if worth]

    @property
    def is_always_clipped(self) -> bool:
        return True

    @property
    def input(self) -> Input:
        if self.images is None:
            return NoImages(self.image_size, None, per=self.example)
        return replace(self.images.input, per=self.example)

    @property
    def fixed_input(self) -> Input:
        return replace(self.images.fixed_input, per=self.example) if self.images else self.input

    @property
    def words(self) -> str:
        columns = f"a linear model of {len(self.inputs)} column{'s' * (len(self.inputs) != 1)}"
        if self.images is None:
            return columns
        return f"{columns}, added to {self.images.words}" if self.inputs else self.images.words

    @property
    def words_with_size(self) -> str:
        return super().words_with_size if self.images else self.words

    @property
    def facts(self) -> dict[str, str]:
        facts = {f"Input {one.name}": one.words for one in self.example.cut.covariates}
        if facts:
            facts["Missing values"] = "each counts as its column's mean, and so does one that the study does not list"
        return (self.images.facts if self.images else {}) | facts

    @property
    def title(self) -> str:
        if self.images is None:
            return self.words
        return f"{self.images.title} with columns"[-500:] if self.inputs else self.images.title

    @property
    def settings(self) -> dict[str, Any]:
        return (self.images.settings if self.images else {}) | self.model_dump(include={"per", "inputs"})

    # The rest is as the network on images has it.

    @property
    def family(self) -> Family:
        return self.images.family if self.images else ADDITIVE

    @property
    def pin(self) -> BackbonePin | None:
        return self.images.pin if self.images else None

    @property
    def centred_features(self) -> int:
        return self.images.centred_features if self.images else 0

    @property
    def gradient_scale(self) -> float:
        return self.images.gradient_scale if self.images else 1.0

    @property
    def checkpoint_hash(self) -> str | None:
        return self.images.checkpoint_hash if self.images else None


_AnyTrained = ImageSpec | SegmentationSpec | AdditiveSpec
ModelSpec = Annotated[_AnyTrained, Field(discriminator="kind")]
"""What the hospitals train together."""


class PixelsSpec(Spec):
    """A student or a teacher that needs no backbone."""

    kind: Literal["pixels"] = "pixels"
    network: PixelNetwork
    image_size: PixelImageSize

    def suits(self, model: TrainedSpec) -> bool:
        """Say whether a study of this model may have this student."""
        return True


class PatchGatSpec(Spec):
    """A graph attention student on a frozen backbone's tokens."""

    kind: Literal["patch-gat"] = "patch-gat"
    backbone: BackbonePin
    features: Annotated[int, Field(ge=1, le=32768)]
    """The length of one token."""
    grid: Grid

    @property
    def network(self) -> str:
        return self.kind

    @property
    def input(self) -> Input:
        return Tokens(self.image_size, self.ct_window, self.backbone, self.grid, self.features, per=self.example)

    @property
    def pin(self) -> BackbonePin:
        return self.backbone

    def suits(self, model: TrainedSpec) -> bool:
        """Say whether the tokens are those of the model's backbone, at its image size."""
        return (self.pin, self.image_size, 2 * self.features) == (model.pin, model.image_size, model.centred_features)


class BagGatSpec(Spec):
    """A graph attention student, whose nodes are the features of an example's instances."""

    takes_regions = True

    kind: Literal["bag-gat"] = "bag-gat"
    backbone: BackbonePin
    features: FeatureCount
    layers: Layers
    max_instances: BagSize

    @model_validator(mode="after")
    def _bags_are_bounded(self) -> Self:
        _require_bounded_bags(self)
        return self

    @property
    def network(self) -> str:
        return self.kind

    @property
    def input(self) -> Input:
        return _feature_bags(self)

    @property
    def pin(self) -> BackbonePin:
        return self.backbone

    def suits(self, model: TrainedSpec) -> bool:
        """Say whether the bags are the model's own."""
        return self.input == model.input


AnyStudent = PixelsSpec | PatchGatSpec | BagGatSpec
StudentSpec = Annotated[AnyStudent, Field(discriminator="kind")]
NetworkSpec = Annotated[_AnyTrained | AnyStudent, Field(discriminator="kind")]
"""What a study can make."""


class AdaptedSpec(Spec):
    """A hospital's own head, added to a multiple of a study's logits. No study can name it."""

    takes_regions = takes_columns = True

    kind: Literal["adapted"] = "adapted"
    shared: NetworkSpec

    @classmethod
    def on(cls, shared: NetworkSpec) -> "AdaptedSpec":
        """Return the description of a hospital's own head on this network."""
        same = shared.model_dump(include={"balanced", "image_size"}) | shared.what_is_read
        return cls.model_validate({**same, **shared.task.spelling, "shared": shared})

    @property
    def input(self) -> Input:
        return self.shared.input

    @property
    def fixed_input(self) -> Input:
        return self.shared.fixed_input

    @property
    def scored_input(self) -> Input:
        return self.shared.scored_input

    @property
    def segmenter(self) -> SegmentationSpec | None:
        return self.shared.segmenter

    @property
    def pin(self) -> BackbonePin | None:
        return self.shared.pin

    @property
    def is_large(self) -> bool:
        return self.shared.is_large

    @property
    def is_private(self) -> bool:
        return False


SavedSpec = Annotated[_AnyTrained | AnyStudent | AdaptedSpec, Field(discriminator="kind")]
