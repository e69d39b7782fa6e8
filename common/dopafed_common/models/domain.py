"""A model's domain: what it knows of the images that it learned from, so that it can refuse any others.

There are three checks, and each is made only if both the model and the input have what it needs: the modality, the
field of view, and the cosine distance of the input's descriptor from the mean one. The server fills the domain in.
"""

from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from dopafed_common.data.acquisition import Acquisition, with_equivalents
from dopafed_common.schema import Document, absent, unset

MODALITY_PATTERN = r"^[A-Z0-9_]{1,16}$"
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
    source: CentreSource
    """Where the centre is from."""
    max_distance: Annotated[float, Field(ge=0, le=2)]
    centre: Annotated[list[Annotated[float, Field(ge=-1, le=1)]], Field(min_length=1, max_length=65536)]
    """The mean descriptor, at unit length."""

    def distance(self, descriptor: NDArray[np.float64]) -> float:
        return 1 - float(descriptor @ self.centre)


class Domain(Document):
    modalities: Annotated[
        list[Annotated[str, Field(pattern=MODALITY_PATTERN)]], Field(max_length=100, exclude_if=unset)
    ] = Field(default=[])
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
