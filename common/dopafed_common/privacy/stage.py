"""A stage: the one description that a hospital both runs and accounts."""

from enum import Enum
from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.schema import Document, Name

MAX_ROUNDS = 100_000
MAX_DIMENSIONS = 100_000_000
MIN_NOISE, MAX_NOISE = 0.01, 1e8

Rounds = Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
SamplingRate = Annotated[float, Field(ge=1e-5, le=1)]
Bound = Annotated[float, Field(ge=1e-6, le=1e6)]
NoiseMultiplier = Annotated[float, Field(ge=MIN_NOISE, le=MAX_NOISE)]
Unit = Literal["patient", "exam", "image"]


class Neighbours(Enum):
    """What one more patient does to the vectors of a stage's sum."""

    ADDS = "adds a vector"
    """The vectors are patients'."""
    CHANGES = "changes a vector"
    """The vectors are teachers', each of which has many patients. Such a stage must not be sampled."""


class Stage(Document):
    """A fixed number of identical private sums."""

    name: Name
    rounds: Rounds
    dimension: Annotated[int, Field(ge=1, le=MAX_DIMENSIONS)]
    sampling_rate: SamplingRate
    """The probability that a patient is in a round's sum."""
    bound: Bound
    """C: how far one patient can move the sum."""
    noise_multiplier: NoiseMultiplier
    """σ: the standard deviation of the noise that the declared colluders do not know, in units of the sensitivity."""
