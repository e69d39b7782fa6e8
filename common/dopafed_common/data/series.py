"""Which DICOM series a study wants."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from dopafed_common.data.headers import NOT_DICOM, Header
from dopafed_common.schema import Document, Text, absent

Pattern = Annotated[Text | None, Field(exclude_if=absent)]
"""Case and spacing play no part, * stands for any text, and | separates alternatives."""


class Series(Document):
    modality: Pattern = None
    body_part: Pattern = None
    description: Pattern = None

    def includes(self, header: Header, aliases: Mapping[str, str]) -> bool:
        """`aliases` give a hospital's own names their meanings. A file of another format says nothing, and passes."""
        return header is NOT_DICOM or all(
            _fits(_meaning(getattr(header, field), aliases), pattern) for field, pattern in self if pattern
        )

    @property
    def words(self) -> str:
        return ", ".join(f"{field.replace('_', ' ')} {pattern!r}" for field, pattern in self if pattern) or "any"


def _meaning(name: str, aliases: Mapping[str, str]) -> str:
    return next((meaning for pattern, meaning in aliases.items() if _fits(name, pattern)), name)


def _fits(name: str, pattern: str) -> bool:
    literal = re.sub(r"[\[?]", r"[\g<0>]", pattern)
    return any(fnmatch.fnmatchcase(_folded(name), _folded(choice)) for choice in literal.split("|"))


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
