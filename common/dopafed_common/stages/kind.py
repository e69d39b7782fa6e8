"""What a kind of stage must say."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from dopafed_common.inputs.kinds import Input
from dopafed_common.privacy.stage import Neighbours, Stage
from dopafed_common.stages.design import Design
from dopafed_common.stages.settings import StageSettings

REPEATS = 3
"""A one-shot release is split into this many equal rounds, so that a lost round costs only a part of it."""


class Recipe(NamedTuple):
    """A stage, but for its noise."""

    rounds: int
    bound: float
    share: float | None
    """Its share, in μ², of what the later stages on the same patients leave. None takes all that the others leave."""
    sampling_rate: float = 1.0


class StageKind(ABC):
    name: str
    neighbours = Neighbours.ADDS
    """A hospital takes this from its own table, and never from the server."""
    reads_held_out = False
    """Whether it reads the held-out patients, and not those who train."""
    product: str | None = None
    """What a hospital gets back from it, as a review says."""

    @abstractmethod
    def is_in(self, design: Design) -> bool: ...

    @abstractmethod
    def parts(self, design: Design) -> dict[str, int]:
        """The length of each part of its vector, in their order."""

    def dimension(self, design: Design) -> int:
        return sum(self.parts(design).values())

    @abstractmethod
    def inputs(self, design: Design) -> list[Input]:
        """The forms in which its contribution gets each image."""

    @abstractmethod
    def recipe(self, design: Design, asked: StageSettings) -> Recipe: ...

    def problem(self, design: Design, stage: Stage) -> str | None:
        """What is wrong with a study that has this stage, if anything."""
        return None

    @abstractmethod
    def contents(self, design: Design) -> str:
        """What a review says that its sums are of."""

    def plain_contents(self, design: Design) -> str:
        """The same for a reader who does not know the field."""
        return self.contents(design)

    def facts(self, design: Design, share: float) -> dict[str, str]:
        """What else a review says, by subject. The first subject is what the stage makes."""
        return {}
