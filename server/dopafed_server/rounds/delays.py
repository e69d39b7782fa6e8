"""How much one hospital may hold up the others: in time, and in lost rounds.

Hospitals differ in size, so each has its own pace, which is the median of its latest rounds in this stage. Once another
hospital has answered, the two paces say how long this one should take in the same round. It is overdue at ten times
that. If it is late and answers, it has cost no round, but it rests until the others have made up for the wait.

A hospital that fails a round is left out for a while. When it has cost its share of the study's rounds, it is asked
only if the others are too few.
"""

import math
import statistics
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

_PACE_ROUNDS = 9
_OVERDUE, _LATE = 10, 2
"""These are multiples of the expected time. A node that is short of time doubles its window, which is not late."""
_NEWCOMER = 6
"""A node's first round after it has connected may load libraries, so it gets this many times the patience."""
_REPAID = 0.5
"""The share of a round's time by which each round lowers what a hospital owes."""

_FIRST_BACKOFF, _MAX_BACKOFF = 2.0, 600.0
_MIN_ALLOWANCE, _ALLOWANCE = 2, 0.03
# Each further bar is twice as long, so a hospital that never recovers costs about ten more rounds in a day.
_FIRST_BAR = 60.0


class Limits(NamedTuple):
    """How long a round waits, in seconds."""

    round_timeout: float = 1800.0
    """The longest wait. A hospital takes as long as a full dataset would, which with a large network is minutes."""
    patience: float = 5.0
    """No hospital is overdue that is less than this behind its pace."""

    @classmethod
    def fixed(cls, round_timeout: float) -> "Limits":
        """Return limits for hospitals whose pace says nothing, such as those that share one machine."""
        return cls(round_timeout, round_timeout)


class Pace:
    """Each hospital's usual time for a round, and the time that it has kept the others waiting."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_PACE_ROUNDS))
        self._owed: dict[str, float] = {}
        self._may_owe = math.inf

    def forget(self) -> None:
        """Begin a new stage, whose work may suit the hospitals' machines quite differently."""
        self._recent.clear()

    def note_late(self, name: str, seconds: float) -> None:
        """Take in an answer that came after its round was given up, so that a pace can follow a lasting change."""
        if self.is_known(name):
            self._recent[name].append(seconds)

    def is_known(self, name: str) -> bool:
        """Say whether a hospital has answered a round of this stage."""
        return name in self._recent

    def allowed(self, name: str, answered: Mapping[str, float], is_newcomer: bool) -> float:
        """Return the seconds after which a hospital is overdue, given those in which others have answered the round."""
        expected, patience = self._expected(name, answered), self._limits.patience
        if is_newcomer:
            patience *= _NEWCOMER
        return min(max(expected + patience, _OVERDUE * expected), self._limits.round_timeout)

    def note(self, answered: Mapping[str, float], unanswered: Mapping[str, float]) -> None:
        """Take in a round: the seconds that the answers took, and those that were spent waiting in vain."""
        if not answered:
            return
        usual = statistics.median(answered.values())
        for name, seconds in {**answered, **unanswered}.items():
            if self.is_known(name):
                lateness = max(0.0, seconds - _LATE * self._expected(name, answered))
                self._owed[name] = self._owed.get(name, 0.0) + lateness
        self._owed = {name: max(0.0, owed - _REPAID * usual) for name, owed in self._owed.items()}
        self._may_owe = max(self._limits.patience, _OVERDUE * usual) / 2
        for name, seconds in answered.items():
            self._recent[name].append(seconds)

    def is_resting(self, name: str) -> bool:
        """Say whether a hospital has kept the others waiting for longer than they have made up for."""
        return self._owed.get(name, 0.0) > self._may_owe

    def _expected(self, name: str, answered: Mapping[str, float]) -> float:
        def scaled(other: str) -> float:
            if not (self.is_known(name) and self.is_known(other)):
                return answered[other]
            own, theirs = statistics.median(self._recent[name]), statistics.median(self._recent[other])
            return answered[other] * max(1.0, own / max(theirs, 1e-3))

        return max(map(scaled, answered.keys() - {name}), default=math.inf)


class Backoff:
    """How long each hospital that failed is left out."""

    def __init__(self, planned_rounds: int) -> None:
        self._allowance = max(_MIN_ALLOWANCE, math.floor(_ALLOWANCE * planned_rounds))
        self._in_a_row: Counter[str] = Counter()
        self._in_all: Counter[str] = Counter()
        self._until: dict[str, float] = {}
        self._barred_until: dict[str, float] = {}

    def answered(self, name: str) -> None:
        """Note that a hospital answered a round."""
        self._in_a_row.pop(name, None)

    def failed(self, name: str) -> None:
        """Note that a hospital failed a round, and double its wait."""
        self._until[name] = time.monotonic() + min(_FIRST_BACKOFF * 2 ** self._in_a_row[name], _MAX_BACKOFF)
        self._in_a_row[name] = min(self._in_a_row[name] + 1, 16)
        self._in_all[name] += 1
        excess = self._in_all[name] - self._allowance
        if excess > 0:
            self._barred_until[name] = time.monotonic() + _FIRST_BAR * 2 ** (excess - 1)

    def has_cost_its_share(self, name: str) -> bool:
        """Say whether a hospital has lost all the rounds that one may."""
        return self._in_all[name] >= self._allowance

    def is_barred(self, name: str) -> bool:
        """Say whether a hospital has cost more than its share, and must wait even if the others need it."""
        return time.monotonic() < self._barred_until.get(name, 0)

    def may_ask(self, name: str) -> bool:
        """Say whether a hospital may be offered the study now."""
        return not self.is_barred(name) and time.monotonic() >= self._until.get(name, 0)
