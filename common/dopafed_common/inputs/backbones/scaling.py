"""From pixels in [0, 1] to the numbers that a backbone was trained on, as its preprocessor_config.json says.

dopafed decodes and resizes images in its own way, and never crops one, since a finding may lie at its edge.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from dopafed_common.inputs.backbones.settings import checked_preprocessing, require_allowed


@dataclass(frozen=True)
class Scaling:
    """A channel becomes (pixel − mean) / deviation."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    is_bgr: bool = False
    """Whether the channels are then reversed."""

    @classmethod
    def of(cls, mean: float | list[float], deviation: float | list[float]) -> "Scaling":
        def by_channel(value: float | list[float]) -> tuple[float, ...]:
            values = value if isinstance(value, list) else [value]
            return tuple(map(float, values * (3 // len(values))))

        return cls(by_channel(mean), by_channel(deviation))


@dataclass(frozen=True)
class Processor:
    """What one of transformers' image processors does besides resizing."""

    switches: dict[str, bool]
    """Those that only it reads, with their defaults."""
    normalises: bool = True


_USUAL = Processor({})
# By the start of the processor's name, and of the `model_type` that has it if the file names none.
_PROCESSORS = {
    "efficientnet": Processor({"include_top": True, "rescale_offset": False}),
    "glpn": Processor({}, normalises=False),
    "mobilevit": Processor({"do_flip_channel_order": True}, normalises=False),
}
_RESCALING = {"do_rescale": bool, "rescale_factor": Annotated[float, Field(ge=1e-6, le=1000)]}


def normalisation(preprocessing: dict[str, Any], name: str) -> Scaling:
    """The mean and the deviation alone."""
    given = checked_preprocessing(preprocessing, name)
    return Scaling.of(given["image_mean"], given["image_std"]) if given.get("do_normalize", True) else Scaling.of(0, 1)


def authors_scaling(preprocessing: dict[str, Any], model_type: str, name: str) -> Scaling:
    """All the steps of the backbone's image processor, as one."""
    named = preprocessing.get("image_processor_type") or preprocessing.get("feature_extractor_type") or model_type
    processor = next((one for start, one in _PROCESSORS.items() if str(named).lower().startswith(start)), _USUAL)
    allowed = _RESCALING | dict.fromkeys(processor.switches, bool)
    given = {key: preprocessing[key] for key in allowed if preprocessing.get(key) is not None}
    require_allowed(given, allowed, f"The preprocessor_config.json of {name}")
    steps: dict[str, Any] = {"do_rescale": True, "rescale_factor": 1 / 255} | processor.switches | given

    usual = normalisation(preprocessing | ({} if processor.normalises else {"do_normalize": False}), name)
    white = 255 * steps["rescale_factor"] if steps["do_rescale"] else 255
    white = 1 if math.isclose(white, 1) else white
    offset = bool(steps["do_rescale"] and steps.get("rescale_offset"))
    # EfficientNet's processor divides by the deviation a second time, even if it does not normalise.
    again = (
        normalisation(preprocessing | {"do_normalize": True}, name) if steps.get("include_top") else Scaling.of(0, 1)
    )
    return Scaling(
        tuple((mean + offset) / white for mean in usual.mean),
        tuple(first * second / white for first, second in zip(usual.deviation, again.deviation, strict=True)),
        steps.get("do_flip_channel_order", False),
    )
