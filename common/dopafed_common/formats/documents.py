"""The version of each stored JSON document, and the steps that upgrade what earlier releases wrote.

A document class that derives from `Stored` describes only today's shape. When it reads the text of an earlier version,
its `Format` first takes each step that lies between the two. A step gets the parsed JSON, which nothing has validated
yet, and leaves alone whatever it does not recognise, so that validation reports it. A version without a step only added
optional keys.

To change a format, raise its version here, at most once between two releases, and add the step that leads to it.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from pydantic import field_validator
from pydantic_core import from_json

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
FILE_LIST = Format(3)
"""Version 2 added the hashes of pixels, and 3 an example's `parts`, `masks` and `groups`."""
