"""The section [model] of a study file."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from dopafed_common.data.decoding.picture import CtWindow
from dopafed_common.data.per import IMAGE, PER, Per, PerName, Scope
from dopafed_common.data.series import Series
from dopafed_common.inputs.backbones.layers import Layers
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE
from dopafed_common.inputs.kinds import ImageSize
from dopafed_common.models.families import BY_MODEL_NAME, FAMILIES, HEAD, TUNED, TUNINGS, Family
from dopafed_common.models.spec import MAX_RANK, ComponentCount, Gain, Width
from dopafed_common.schema import Document, Text, one_of

Tuning = Annotated[str, one_of(TUNINGS)]


class ModelPlan(Document):
    name: Text = DEFAULT_BACKBONE
    image_size: ImageSize | None = None
    components: ComponentCount | None = None
    width: Width | None = None
    layers: Layers | None = None
    ct_window: CtWindow | None = None
    per: PerName | None = None
    series: Series | None = None
    checkpoint: Text | None = None
    tune: Tuning | None = None
    blocks: Annotated[int | None, Field(ge=1)] = None
    rank: Annotated[int | None, Field(ge=1, le=MAX_RANK)] = None
    gain: Gain | None = None

    @property
    def family(self) -> Family:
        return BY_MODEL_NAME.get(self.name) or (TUNED if self.tune else HEAD)

    @property
    def size(self) -> int:
        return self.image_size or self.family.size(self.example)

    @property
    def example(self) -> Per:
        return PER[self.per] if self.per else IMAGE

    @property
    def scope(self) -> Scope:
        return Scope(self.example, self.series)

    @model_validator(mode="after")
    def _settings_suit_the_family(self) -> Self:
        def title(family: Family) -> str:
            return "a backbone" if family.has_backbone else family.kind

        for other in FAMILIES.values():
            for key in other.settings:
                if key not in self.family.settings and getattr(self, key) is not None:
                    raise ValueError(f"{key} is for {title(other)}, not for {title(self.family)}; remove it")
        if self.blocks and self.tune not in ("blocks", "lora"):
            raise ValueError('blocks needs tune = "blocks" or "lora"')
        if self.gain and not self.tune:
            raise ValueError("gain needs tune")
        if self.rank and self.tune != "lora":
            raise ValueError('rank needs tune = "lora"')
        if self.size < self.family.least_image_size:
            raise ValueError(f"image_size should be at least {self.family.least_image_size} for {self.name}")
        return self
