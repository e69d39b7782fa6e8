"""The version of each stored JSON document, and the steps that upgrade what earlier releases wrote.

A document class that derives from `Stored` describes only today's shape. When it reads the text of an earlier version,
its `Format` first takes each step that lies between the two. A step gets the parsed JSON, which nothing has validated
yet, and leaves alone whatever it does not recognise, so that validation reports it. A version without a step only added
optional keys.

To change a format, raise its version here, at most once between two releases, and add the step that leads to it.

A model, the votes and the journal are safetensors files that carry their own SHA-256, so that damage is noticed
wherever they are copied to. The hash is the field `checksum`, second in the file's notes. It covers the whole file,
with zeros in its own place. It shows only accidents, since whoever changes a file on purpose can also change the hash.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from pydantic import field_validator
from pydantic_core import from_json

from dopafed_common.errors import UserError
from dopafed_common.schema import Document

Json = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """One kind of stored document: the version that is written, and the way to it from each earlier one."""

    version: int
    steps: Mapping[int, Callable[[Json], Json]] = field(default_factory=dict)
    """Each step is listed under the version that it leads to."""

    def upgraded(self, text: bytes | str) -> bytes | str:
        """Return JSON text of an earlier version in the current one. Any other text is returned as it is."""
        if isinstance(text, bytes) and text.startswith(b'{"format":%d,' % self.version):
            return text  # A catalogue is too large to be parsed twice.
        try:
            stored = from_json(text)
        except (ValueError, TypeError):  # Validation says what is wrong. The TypeError is for a lone surrogate.
            return text
        if not isinstance(stored, dict) or type(stored.get("format")) is not int:
            return text
        if not 1 <= stored["format"] < self.version:
            return text
        for version in range(stored["format"] + 1, self.version + 1):
            if version in self.steps:
                stored = self.steps[version](stored)
        return json.dumps(stored | {"format": self.version})


class Stored(Document):
    """A document that is read in any released version, and always written in the newest. Its first key is `format`."""

    FORMAT: ClassVar[Format]
    format: int

    @field_validator("format")
    @classmethod
    def _is_current(cls, version: int) -> int:
        if version != cls.FORMAT.version:
            raise ValueError(f"should be {cls.FORMAT.version}")
        return version

    @classmethod
    def checked(cls, source: bytes | str | Json, what: str) -> Self:
        """Validate JSON text after upgrading it, or a dictionary in today's shape."""
        if not isinstance(source, dict):
            source = cls.FORMAT.upgraded(source)
        return super().checked(source, what)


def _changed(document: Json, key: str, step: Callable[[Json], Json]) -> Json:
    """Return the document with `step` applied to the object under `key`, if there is one."""
    if not isinstance(document.get(key), dict):
        return document
    return document | {key: step(document[key])}


def _with_layers_named(spec: Json) -> Json:
    """Replace a model's flag `middle`, `mixed` or `merged` by `layers`. A hospital's own model contains another."""
    spec = _changed(spec, "shared", _with_layers_named)
    flags = [name for name in ("middle", "mixed", "merged") if spec.get(name) is True]
    if len(flags) != 1:
        return spec
    return {key: value for key, value in spec.items() if key not in flags} | {"layers": flags[0]}


def _model_5(notes: Json) -> Json:
    return _changed(notes, "model", _with_layers_named)


def _study_6(study: Json) -> Json:
    """Archive the study, since its sums were laid out in ways that are no longer computed.

    Its stages stay as they are, and so does its ε: an evaluation was added to the other stages unless it said that it
    was parallel, which none did before version 5.
    """
    study = _changed(study, "model", _with_layers_named)
    study = _changed(study, "evaluation", lambda evaluation: {"parallel": False} | evaluation)
    return study | {"archived": True}


STUDY = Format(6, {6: _study_6})
MODEL = Format(5, {5: _model_5})
"""The notes in a model's or a student's file. Version 4 added the checksum, and 5 the domain."""
RESULT = Format(3)
VOTES = Format(2)
"""Version 2 added the checksum."""
JOURNAL = Format(3)
"""Version 2 added the checksum and the second copy, and 3 the `noise_factor`."""
FILE_LIST = Format(4)
"""Version 2 added the hashes of pixels, 3 an example's `parts`, `masks` and `groups`, and 4 its channels and
`values`."""
CATALOGUE = Format(2)
"""Version 2 added the names of a file's channels."""
OWN_MODELS = Format(2)
"""Version 2 added the scores on the other sites' patients."""

BLANK = "0" * 64
RESTORE_MODEL = "Copy it from a backup, or from the run folder at the server or at another hospital."

_KEY = rb"\"checksum\":\""
# The file starts with the length of its header, in eight bytes, and then with the notes.
_KEY_START = 8 + len(rb'{"__metadata__":{"dopafed":"{\"format\":4,')
_START = _KEY_START + len(_KEY)
_END = _START + len(BLANK)


def with_checksum(content: bytes) -> bytes:
    """Return a file whose checksum is BLANK with its true checksum in that place."""
    assert content[_KEY_START:_END] == _KEY + BLANK.encode()
    return b"".join([content[:_START], _checksum(content), memoryview(content)[_END:]])


def require_undamaged(content: bytes, what: str, advice: str = "") -> bytes:
    """Return `content`, or raise UserError if its checksum is wrong. A file from before checksums passes."""
    # One wrong byte in the key must not make a file look like one of those.
    wrong_bytes = sum(found != expected for found, expected in zip(content[_KEY_START:_START], _KEY, strict=False))
    has_checksum = wrong_bytes <= 1
    if has_checksum and content[_START:_END] != _checksum(content):
        raise UserError(f"{what} is damaged: its content does not match its hash. {advice}".strip())
    return content


def _checksum(content: bytes) -> bytes:
    whole = hashlib.sha256(content[:_START] + BLANK.encode())
    whole.update(memoryview(content)[_END:])
    return whole.hexdigest().encode()
