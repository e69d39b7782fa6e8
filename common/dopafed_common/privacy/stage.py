"""A stage: the one description that a hospital both runs and accounts."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dopafed_common.schema import Document

MOST_ROUNDS = 100_000
MOST_DIMENSIONS = 100_000_000
LEAST_NOISE = 0.01

Rounds = Annotated[int, Field(ge=1, le=MOST_ROUNDS)]
SamplingRate = Annotated[float, Field(ge=1e-5, le=1)]
Bound = Annotated[float, Field(ge=1e-6, le=1e6)]
NoiseMultiplier = Annotated[float, Field(ge=LEAST_NOISE, le=1e8)]
StageName = Literal["statistics", "training", "voting", "evaluation"]


class Stage(Document):
    """A fixed number of identical private sums."""

    name: StageName
    rounds: Rounds
    dimension: Annotated[int, Field(ge=1, le=MOST_DIMENSIONS)]
    sampling_rate: SamplingRate
    """The chance that a patient is in a round's sum."""
    bound: Bound
    """C: how far one patient can move the sum."""
    noise_multiplier: NoiseMultiplier
    """σ: the deviation of the noise that the declared colluders do not know, in units of the sensitivity."""

    @property
    def sums_teachers(self) -> bool:
        """Whether the vectors are teachers'. A patient then changes one vector, instead of adding one."""
        return self.name == "voting"

    @model_validator(mode="after")
    def _only_patients_are_sampled(self) -> Self:
        # The accountant credits sampling for adding a vector. For changing one, that would understate ε.
        if self.sums_teachers and self.sampling_rate != 1:
            raise ValueError("should have a sampling_rate of 1, since teachers are not sampled")
        return self
