"""Strict, versioned documents, and errors that name the field."""

import difflib
import json
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails, from_json

from dopafed_common.errors import MAX_LISTED, UserError, listed

# No document has a use for more, and the longest, a certificate's serial number, has 48.
_MAX_DIGITS = 100
_LONG_NUMBER = rf"[:,\[]\s*-?[0-9]{{{_MAX_DIGITS}}}"
_MAX_LEVELS = 50
_JSON_CAUSES = {
    "recursion limit exceeded": "it is nested too deeply",
    "number out of range": "it has a number with too many digits",
}


# The joiner, the non-joiner, the word breaks of Thai or Khmer, and the vowel separator of Mongolian.
_JOINERS = "\u200c\u200d\u200b\u2060\u180e"
# Each acts like one invisible letter. Overrides, embeddings and isolates reorder whole runs, and are never safe.
_DIRECTION_MARKS = "\u200e\u200f\u061c"
INVISIBLE_MARKS = _JOINERS + _DIRECTION_MARKS + "\u00ad\ufeff"


def unsafe_characters(text: str) -> set[str]:
    """Return the characters of a text that could steer a terminal, or make the text look like another.

    Joiners are safe in a script that may need them, and direction marks beside right-to-left letters. Among Latin
    letters alone, they could only hide a difference or change the order of numbers.
    """
    if text.isprintable():
        return set()
    visible = {one for one in text if one.isprintable()}
    unsafe = {one for one in set(text) - visible if unicodedata.category(one) != "Zs"}
    if any(unicodedata.category(one) in ("Lo", "So") and one > "\u0590" for one in visible):
        unsafe -= set(_JOINERS)
    if any(unicodedata.bidirectional(one) in ("R", "AL", "AN") for one in visible):
        unsafe -= set(_DIRECTION_MARKS)
    return unsafe


def named_character(character: str) -> str:
    """Return a character's code and its name, such as U+00A0 NO-BREAK SPACE."""
    return f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()


def _printable(text: str) -> str:
    # A peer's text reaches operators' terminals, where control characters could redraw what they review.
    unsafe = unsafe_characters(text)
    if unsafe:
        place = min(map(text.index, unsafe))
        name = named_character(text[place])
        raise ValueError(f"should be printable text; delete the invisible {name}, which is character {place + 1}")
    if text != text.strip():
        raise ValueError("should be printable text with no spaces at its ends")
    return text


def is_name(text: str) -> bool:
    """Whether `text` is safe as a file name and in a certificate."""
    letters = text.replace("-", "").replace("_", "").replace(".", "")
    return len(text) <= 48 and text.isascii() and text[:1].isalnum() and letters.isalnum()


NAME_RULE = "should be at most 48 letters (a-z), digits, '.', '_' or '-', starting with a letter or digit"


def _name(text: str) -> str:
    if not is_name(text):
        raise ValueError(NAME_RULE)
    return text


Text = Annotated[str, Field(min_length=1, max_length=500), AfterValidator(_printable)]
LongText = Annotated[str, Field(min_length=1, max_length=2000), AfterValidator(_printable)]
Name = Annotated[str, AfterValidator(_name)]
Hex32 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


def one_of(names: Collection[str]) -> AfterValidator:
    """For a name that must be in a table."""

    def listed_name(name: str) -> str:
        if name not in names:
            *others, last = map(repr, names)
            raise ValueError(f"should be {', '.join(others)} or {last}")
        return name

    return AfterValidator(listed_name)


def absent(value: object) -> bool:
    """For `exclude_if`: a document that does not use an optional part is written without it."""
    return value is None


def unset(value: object) -> bool:
    """Likewise for a flag or a count."""
    return not value


class Document(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, serialize_by_alias=True)

    @classmethod
    def checked(cls, source: bytes | str | dict[str, Any], what: str) -> Self:
        """Validate JSON text or a dictionary, reporting every problem at once."""
        flaw = _too_large(source)
        if flaw:
            raise listed(f"{what} is not valid:", [flaw])
        try:
            return cls.model_validate(source) if isinstance(source, dict) else cls.model_validate_json(source)
        except ValidationError as error:
            details = error.errors()
        for detail in details:
            if detail["loc"] == ("format",) and type(detail["input"]) is int:
                raise UserError(
                    f"{what} has format {detail['input']!r}, which this version of dopafed does not know. "
                    "Upgrade dopafed."
                )
        described = [_describe(cls, detail) for detail in details[:MAX_LISTED]]
        raise listed(f"{what} is not valid:", described, len(details) - len(described))

    def encoded(self) -> bytes:
        return json.dumps(self.model_dump(mode="json"), indent=2).encode() + b"\n"


def _too_large(source: bytes | str | dict[str, Any]) -> str | None:
    """Names a number or a nesting that would overflow in what reads it later, even in the message that refuses it."""
    values: object = source
    if not isinstance(source, dict):
        text = source.encode(errors="replace") if isinstance(source, str) else source
        with suppress(ValueError):  # Validation says what is wrong with the JSON.
            values = re.search(_LONG_NUMBER.encode(), text) and from_json(text)
    waiting: list[tuple[tuple[int | str, ...], object]] = [((), values)]
    while waiting:
        place, value = waiting.pop()
        if len(place) > _MAX_LEVELS:
            return f"{_dotted(place[:1])}: is nested too deeply"
        if isinstance(value, int) and abs(value) >= 10**_MAX_DIGITS:
            return f"{_dotted(place)}: has too many digits"
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += [((*place, key), inner) for key, inner in items if not isinstance(inner, str | float)]
    return None


def _dotted(place: tuple[int | str, ...]) -> str:
    return ".".join(f"{part if isinstance(part, str) and part.isprintable() else repr(part):.80}" for part in place)


def _describe(model: type[BaseModel], detail: ErrorDetails) -> str:
    field = _dotted(detail["loc"])
    if detail["type"] == "extra_forbidden":
        known = _keys(model)
        close = difflib.get_close_matches(str(detail["loc"][-1])[:80].lower(), known, n=1)
        return f"{field}: unknown key" + (f"; did you mean {known[close[0]]}?" if close else "")
    if detail["type"] == "missing":
        return f"{field}: is required"
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if detail["type"] == "json_invalid":
        message = next((cause for words, cause in _JSON_CAUSES.items() if words in message), message)
    # Some of pydantic's messages quote the input as it is.
    message = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in message[:1000])
    if not field:
        return message
    found = "" if isinstance(detail["input"], dict) else f" (found {detail['input']!r:.60})"
    return f"{field}: {message}{found}"


def _keys(model: type[BaseModel], prefix: str = "") -> dict[str, str]:
    """Each key of a document, with its dotted place."""
    keys: dict[str, str] = {}
    for name, field in model.model_fields.items():
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys |= _keys(kind, f"{prefix}{name}.")
        keys[field.alias or name] = prefix + (field.alias or name)
    return keys
