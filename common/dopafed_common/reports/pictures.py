"""attention.json: where a student looks in a few public images, or a model's masks on test images.

They are kept so that the report can be written again.
"""

from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.schema import Document, Text


class AttentionPicture(Document):
    """One figure of the report, with what its caption needs."""

    label: Text
    probability: Annotated[float, Field(ge=0, le=1)]
    """The student's probability of the label, or the Dice score of a predicted mask."""
    jpeg: Annotated[str, Field(pattern="^[A-Za-z0-9+/=]+$")]
    """The image as a JPEG file, in base 64."""


class AttentionPictures(Document):
    """The content of attention.json."""

    format: Literal[1] = 1
    images: list[AttentionPicture]
