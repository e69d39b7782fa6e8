"""attention.json: where a student looks in a few public images, or a model's outlines on test images.

They are kept so that the report can be written again.
"""

from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.schema import Document, Text


class AttentionPicture(Document):
    label: Text
    probability: Annotated[float, Field(ge=0, le=1)]
    """Or an outline's Dice."""
    jpeg: Annotated[str, Field(pattern="^[A-Za-z0-9+/=]+$")]
    """In base 64."""


class AttentionPictures(Document):
    format: Literal[1] = 1
    images: list[AttentionPicture]
