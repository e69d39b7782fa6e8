"""A stage: the one description that a hospital both runs and accounts."""

from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.schema import Document

MOST_ROUNDS = 100_000
MOST_DIMENSIONS = 100_000_000
LEAST_NOISE = 0.01

Rounds = Annotated[int, Field(ge=1, le=MOST_ROUNDS)]
SamplingRate = Annotated[float, Field(ge=1e-5, le=1)]
Bound = Annotated[float, Field(ge=1e-6, le=1e6)]
StageName = Literal["statistics", "training"]


class Stage(Document):
    """A fixed number of identical private sums."""

    name: StageName
    rounds: Rounds
    dimension: Annotated[int, Field(ge=1, le=MOST_DIMENSIONS)]
    sampling_rate: SamplingRate
    """The chance that a patient is in a round's sum."""
    bound: Bound
    """C: each patient's vector is clipped to this length."""
    noise_multiplier: Annotated[float, Field(ge=LEAST_NOISE, le=1e8)]
    """σ: the deviation of the noise that the declared colluders do not know, in units of the sensitivity."""
