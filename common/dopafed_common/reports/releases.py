"""releases.json, in a hospital's run folder: what its own ledger records of the study."""

from collections.abc import Iterable
from typing import Literal, Self

from dopafed_common.privacy.stage import Rounds
from dopafed_common.schema import Document, Name
from dopafed_common.stages.table import StageName


class Stretch(Document):
    """Consecutive rounds of one stage."""

    stage: StageName
    first: Rounds
    last: Rounds

    @property
    def length(self) -> int:
        return self.last - self.first + 1

    @classmethod
    def joined(cls, stretches: Iterable["Stretch"]) -> list[Self]:
        """The same rounds, which are given in their order, in as few stretches as possible."""
        joined: list[Self] = []
        for stretch in stretches:
            goes_on = joined and (joined[-1].stage, joined[-1].last + 1) == (stretch.stage, stretch.first)
            first = joined.pop().first if goes_on else stretch.first
            joined.append(cls(stage=stretch.stage, first=first, last=stretch.last))
        return joined


class OwnReleases(Document):
    format: Literal[1] = 1
    hospital: Name
    released: list[Stretch]
    failed: list[Stretch]
    """The rounds that it began and gave no release for."""
