"""Who asks for a study, and why. These are the researcher's own words, which nothing checks but a person."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from dopafed_common.schema import Document, LongText, Text, absent, unsafe_characters

Subject = Literal["purpose", "institution", "contact", "ethics"]
SUBJECTS: dict[Subject, str] = {
    "purpose": "Purpose",
    "institution": "Institution",
    "contact": "Contact",
    "ethics": "Ethics reference",
}
# The soft hyphen and the left-to-right mark come along from word processors and address books, and say nothing.
_PASTED = {"\u00ad", "\u200e"}


def _on_one_line(value: object) -> object:
    """A paragraph may be typed over several lines. A blank is no statement."""
    if not isinstance(value, str):
        return value
    for mark in unsafe_characters(value) & _PASTED:
        value = value.replace(mark, "")
    return " ".join(value.split()) or None


_Line = Annotated[Text | None, BeforeValidator(_on_one_line), Field(exclude_if=absent)]


class About(Document):
    purpose: Annotated[LongText | None, BeforeValidator(_on_one_line), Field(exclude_if=absent)] = None
    institution: _Line = None
    contact: _Line = None
    ethics: _Line = None

    def __bool__(self) -> bool:
        return bool(self.facts)

    @property
    def facts(self) -> dict[str, str]:
        return {words: stated for subject, words in SUBJECTS.items() if (stated := getattr(self, subject))}


UNSTATED = About()
