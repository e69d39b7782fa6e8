"""A dataset's examples with their labels."""

from dataclasses import dataclass, field

from dopafed_common.data.sources import Source

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "public": "public",
}
Details = tuple[tuple[str, str], ...]
"""The name of each column that a study may ask for, with an example's value in it."""


@dataclass(frozen=True, slots=True)
class Findings:
    """One image's labels in a multi-label dataset. What is not named is absent."""

    present: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()
    others_unknown: bool = False

    def __str__(self) -> str:
        names = [*self.present, *(f"{name}?" for name in self.unknown), *["?"] * self.others_unknown]
        return "|".join(names) or "no finding"


@dataclass(frozen=True, slots=True)
class Record:
    path: Source
    label: str | Findings
    """Empty only in the public split."""
    patient: str | None = None
    split: str | None = None
    extra: str | None = field(default=None, compare=False)
    """Its cell in the one further column that was asked for."""
    details: Details = field(default=(), compare=False)

    @property
    def names(self) -> tuple[str, ...]:
        """Its class, or its findings."""
        return self.label.present if isinstance(self.label, Findings) else (self.label,) * bool(self.label)
