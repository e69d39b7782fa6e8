"""How long a hospital that failed is left out, so that it cannot use up the study's rounds."""

import time
from collections import Counter

from dopafed_common.privacy.stage import Stage

_FIRST_BACKOFF, _MAX_BACKOFF = 2.0, 600.0
_MIN_ALLOWANCE, _ALLOWANCE = 2, 0.05
# Each further bar is twice as long, so a hospital that never recovers costs about ten more rounds in a day.
_FIRST_BAR = 60.0


class Backoff:
    def __init__(self) -> None:
        self._in_a_row: Counter[str] = Counter()
        self._in_stage: Counter[str] = Counter()
        self._until: dict[str, float] = {}
        self._barred_until: dict[str, float] = {}
        self._stage: Stage | None = None

    def enter(self, stage: Stage) -> None:
        if stage != self._stage:
            self._stage, self._in_stage, self._barred_until = stage, Counter(), {}

    def answered(self, name: str) -> None:
        self._in_a_row.pop(name, None)

    def failed(self, name: str) -> None:
        self._until[name] = time.monotonic() + min(_FIRST_BACKOFF * 2 ** self._in_a_row[name], _MAX_BACKOFF)
        self._in_a_row[name] = min(self._in_a_row[name] + 1, 16)
        self._in_stage[name] += 1
        allowance = max(_MIN_ALLOWANCE, _ALLOWANCE * (self._stage.rounds if self._stage else 0))
        excess = self._in_stage[name] - allowance
        if excess >= 0:
            self._barred_until[name] = time.monotonic() + _FIRST_BAR * 2 ** int(excess)

    def is_barred(self, name: str) -> bool:
        """Whether it has cost this stage all the rounds that one hospital may, and must wait for another try."""
        return time.monotonic() < self._barred_until.get(name, 0)

    def may_ask(self, name: str) -> bool:
        return not self.is_barred(name) and time.monotonic() >= self._until.get(name, 0)
