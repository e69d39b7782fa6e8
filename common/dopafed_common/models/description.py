"""The notes that a saved model carries. Reading them needs no torch."""

import json
from pathlib import Path
from typing import Annotated, Self

import safetensors
from pydantic import Field, model_validator

from dopafed_common.checksum import BLANK, RESTORE_MODEL, require_undamaged
from dopafed_common.errors import UserError
from dopafed_common.formats.documents import MODEL, Stored
from dopafed_common.models.domain import UNKNOWN_DOMAIN, Domain
from dopafed_common.models.spec import SavedSpec
from dopafed_common.schema import Hex32, Text, absent
from dopafed_common.tasks.classes import Classes

METADATA_KEY = "dopafed"
NOT_PRIVATE = (
    "NOT PRIVATE. A hospital fitted this model to its own patients without noise, so no ε covers it, and it can reveal "
    "them. Keep it like their records."
)


class Description(Stored):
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


def description_in(content: bytes) -> Description | None:
    """Return the description in a sound safetensors file, or None if it has bare weights."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    notes = (header.get("__metadata__") or {}).get(METADATA_KEY)
    if notes is None:
        return None
    return Description.checked(notes, "The model")


def domain_in(content: bytes) -> Domain:
    """Return the domain in a sound safetensors file. Bare weights have none."""
    description = description_in(content)
    return description.domain if description else UNKNOWN_DOMAIN


def read_model(path: Path) -> tuple[Description, bytes]:
    """A saved model's notes, and the whole file."""
    content = require_undamaged(path.read_bytes(), str(path), RESTORE_MODEL)
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}. {RESTORE_MODEL}") from None
    if METADATA_KEY not in metadata:
        raise UserError(f"{path} is not a dopafed model.")
    return Description.checked(metadata[METADATA_KEY], str(path)), content


def read_private_model(path: Path) -> tuple[Description, bytes]:
    """For any model that is to be sent to others."""
    description, content = read_model(path)
    if not description.model.is_private:
        raise UserError(
            f"{path} is not private: a hospital fitted it to its own patients without noise. dopafed sends no such "
            "model to anyone. Use the model of the study itself."
        )
    return description, content
