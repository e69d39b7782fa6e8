"""The description that a saved model carries in its file's notes. Reading it needs no torch.

Beside the classes and the network, it has the model's domain: what the model knows of the images that it learned from,
so that it can refuse any others. There are three checks, and each is made only if both the model and the input have
what it needs: the modality, the field of view, and the cosine distance of the input's descriptor from the mean one. The
server fills the domain in.
"""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import safetensors
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, model_validator

from dopafed_common.data.acquisition import Acquisition, with_equivalents
from dopafed_common.errors import UserError
from dopafed_common.formats.documents import BLANK, MODEL, RESTORE_MODEL, Stored, require_undamaged
from dopafed_common.models.spec import SavedSpec
from dopafed_common.schema import Document, Hex32, Text, absent, unset
from dopafed_common.tasks.classes import Classes

MODALITY_PATTERN = r"^[A-Z0-9_]{1,16}$"
_Modality = Annotated[str, Field(pattern=MODALITY_PATTERN)]
BLANK_WARNING = "The image is blank."
CentreSource = Literal["public images", "private sums"]
_SOURCES: dict[CentreSource, str] = {
    "public images": "the server's public images",
    "private sums": "the hospitals' patients, taken from the study's noisy sums",
}


def _rising(ends: list[float]) -> list[float]:
    if ends[0] >= ends[1]:
        raise ValueError("should be the smallest and then the largest, in millimetres, such as [30, 80]")
    return ends


FieldOfView = Annotated[
    list[Annotated[float, Field(ge=0, le=1e9)]], Field(min_length=2, max_length=2), AfterValidator(_rising)
]
"""The range of an example's longest side, in millimetres."""


class Appearance(Document):
    """What the model's images look like: their mean descriptor, and how far from it an input may lie."""

    source: CentreSource
    """Where the centre is from."""
    max_distance: Annotated[float, Field(ge=0, le=2)]
    centre: Annotated[list[Annotated[float, Field(ge=-1, le=1)]], Field(min_length=1, max_length=65536)]
    """The mean descriptor, at unit length."""

    def distance(self, descriptor: NDArray[np.float64]) -> float:
        """Return the cosine distance of a descriptor of unit length from the centre."""
        return 1 - float(descriptor @ self.centre)


class Domain(Document):
    """The inputs that a model answers for. What is unknown is left out, and is not checked."""

    modalities: Annotated[list[_Modality], Field(max_length=100, exclude_if=unset)] = Field(default=[])
    field_of_view: Annotated[FieldOfView | None, Field(exclude_if=absent)] = None
    appearance: Annotated[Appearance | None, Field(exclude_if=absent)] = None

    def acquisition_warning(self, acquisition: Acquisition) -> str:
        """Say why an example that was taken so is outside the domain, or return an empty string."""
        others = acquisition.modalities - with_equivalents(self.modalities)
        if self.modalities and others:
            return f"The modality is {min(others)[:16]!r}, and the model is for {' or '.join(self.modalities)}."
        low, high = self.field_of_view or (0, np.inf)
        for length in acquisition.fields_of_view:
            if not low <= length <= high:
                return f"The field of view is {length:,.4g} mm, and the model is for {low:,.10g} to {high:,.10g} mm."
        return ""

    def appearance_warning(self, descriptor: NDArray[np.float64]) -> str:
        """Say why an example that looks so is outside the domain, or return an empty string."""
        if self.appearance is None:
            return ""
        distance, limit = self.appearance.distance(descriptor), self.appearance.max_distance
        if distance <= limit:
            return ""
        return (
            "The image is unlike those that the model learned from: its distance from their mean is "
            f"{distance:.3g}, and the limit is {limit:.3g}."
        )

    @property
    def words(self) -> str:
        """Say which inputs get a warning, in whole sentences."""
        causes = ["is blank"]
        if self.modalities:
            causes.append(f"is DICOM of another modality than {' or '.join(self.modalities)}")
        if self.field_of_view:
            causes.append("has a field of view outside {:,.10g} to {:,.10g} mm".format(*self.field_of_view))
        if self.appearance:
            causes.append(f"lies far from the mean of {_SOURCES[self.appearance.source]}")
        words = f"dopafed gives a warning in place of an answer for an input that {', or '.join(causes)}."
        if self.appearance:
            return words
        return f"{words} This model does not know what its images look like, so it may answer for other kinds too."


UNKNOWN_DOMAIN = Domain()
METADATA_KEY = "dopafed"
NOT_PRIVATE = (
    "NOT PRIVATE. A hospital fitted this model to its own patients without noise, so no ε covers it, and it can reveal "
    "them. Keep it like their records."
)


class Description(Stored):
    """All that a model's file says beside its weights."""

    FORMAT = MODEL
    format: int = MODEL.version
    checksum: Hex32 = BLANK
    warning: Annotated[Text | None, Field(exclude_if=absent)] = None
    """It says in words that the model is not private."""
    classes: Classes
    model: SavedSpec
    domain: Domain = UNKNOWN_DOMAIN

    @model_validator(mode="after")
    def _is_marked(self) -> Self:
        if self.model.is_private == bool(self.warning):
            raise ValueError("warning: should be there if the model is not private, and only then")
        return self


def description_in(content: bytes, what: str = "The model") -> Description | None:
    """Return the description in a sound safetensors file, or None if it has bare weights."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    notes = (header.get("__metadata__") or {}).get(METADATA_KEY)
    if notes is None:
        return None
    return Description.checked(notes, what)


def domain_in(content: bytes) -> Domain:
    """Return the domain in a sound safetensors file. Bare weights have none."""
    description = description_in(content)
    return description.domain if description else UNKNOWN_DOMAIN


def read_model(path: Path) -> tuple[Description, bytes]:
    """Return a saved model's description and its whole file, after checking its hash."""
    content = require_undamaged(path.read_bytes(), str(path), RESTORE_MODEL)
    try:
        with safetensors.safe_open(path, "np"):
            description = description_in(content, str(path))
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}. {RESTORE_MODEL}") from None
    if description is None:
        raise UserError(f"{path} is not a dopafed model.")
    return description, content


def read_private_model(path: Path) -> tuple[Description, bytes]:
    """Read a model that is to be sent to others, and refuse one that is not private."""
    description, content = read_model(path)
    if not description.model.is_private:
        raise UserError(
            f"{path} is not private: a hospital fitted it to its own patients without noise. dopafed sends no such "
            "model to anyone. Use the model of the study itself."
        )
    return description, content
