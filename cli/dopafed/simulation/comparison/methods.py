"""The methods, and the settings that each may try."""

import itertools
from dataclasses import dataclass
from typing import Literal

_PAPERS_LOCAL_STEPS = 5


@dataclass(frozen=True)
class Setting:
    """The first three multiply the study's own."""

    step: float = 1
    clip: float = 1
    rounds: int = 1
    local_steps: int = 1


@dataclass(frozen=True)
class Method:
    key: str
    name: str
    noise: Literal["none", "once", "shared", "each"]
    """Whether the full noise is added once, in shares that allow for the colluders, or by each hospital."""
    models: Literal["one", "averaged", "apart"]
    """Whether all data moves one model, or each hospital moves its own."""

    def settings(self, local_steps: int | None) -> list[Setting]:
        """The study's own comes first, and so wins a tie."""
        if self.noise == "none":
            local = (local_steps or _PAPERS_LOCAL_STEPS) if self.models == "averaged" else 1
            return [Setting(step, 1, rounds, local) for step, rounds in itertools.product((1, 0.25, 4), (1, 3))]
        locals_ = ([local_steps] if local_steps else [1, _PAPERS_LOCAL_STEPS]) if self.models == "averaged" else [1]
        return [
            Setting(step, clip, 1, local) for step, clip, local in itertools.product((1, 0.5, 2), (1, 0.5, 2), locals_)
        ]


DOPAFED = Method("dopafed", "dopafed", "shared", "one")
METHODS = (
    DOPAFED,
    Method("central-dp", "Central DP-SGD", "once", "one"),
    Method("parallel-dp", "Parallel DP", "each", "averaged"),
    Method("central", "Central, not private", "none", "one"),
    Method("federated", "Federated, not private", "none", "averaged"),
    Method("alone", "One hospital alone, not private", "none", "apart"),
)
