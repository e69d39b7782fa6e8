"""What each dataset's cap has left.

Datasets that have a patient in common form a group, directly or through others. Every study on a group counts against
the cap of each dataset in it, at that cap's own unit and colluders. So no patient spends more than any cap that covers
them. Plain sums stay valid when each study is chosen in view of the last.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from fractions import Fraction

from dopafed_client.boundary.entries import (
    Approval,
    Conversion,
    Dataset,
    Entry,
    OtherNumbering,
    Overlap,
    Restored,
    Spent,
)
from dopafed_common.errors import UserError

Budget = tuple[Fraction, Fraction]
"""ε and δ."""


class Caps:
    def __init__(self, charged: Callable[[], list[Approval]]) -> None:
        self._charged = charged
        self.datasets: dict[str, Dataset] = {}
        self.blocked: set[str] = set()
        self.overlaps: dict[str, set[str]] = defaultdict(set)
        self.other_numberings: dict[str, set[str]] = defaultdict(set)
        self._conversions: dict[tuple[str, str, int], float] = {}
        self._is_restored = False
        self._unlisted: dict[str, Budget] = defaultdict(lambda: (Fraction(0), Fraction(0)))
        """Spending that the operator entered, beyond that of the studies here."""

    def take(self, entry: Entry) -> None:
        match entry:
            case Dataset():
                self.datasets[entry.name] = entry
                if self._is_restored:  # It may have been added, and have spent, since the backup.
                    self.blocked.add(entry.name)
            case Restored():
                self._is_restored, self.blocked = True, set(self.datasets)
            case Spent():
                (epsilon, delta), before = self._own_spending(entry.dataset), self._unlisted[entry.dataset]
                more = _decimal(entry.epsilon) - epsilon, _decimal(entry.delta) - delta
                self._unlisted[entry.dataset] = before[0] + more[0], before[1] + more[1]
                self.blocked.discard(entry.dataset)
            case Overlap() | OtherNumbering():
                pairs = self.overlaps if isinstance(entry, Overlap) else self.other_numberings
                pairs[entry.dataset].add(entry.other)
                pairs[entry.other].add(entry.dataset)
            case Conversion():
                self._conversions[entry.digest, entry.unit, entry.colluders] = entry.epsilon

    def group(self, *names: str) -> list[str]:
        """These datasets first, and then all that share a cap with them."""
        group = list(names)
        for name in group:
            group += sorted(self.overlaps[name] - self.other_numberings[name] - set(group))
        return group

    def studies(self, group: Collection[str]) -> list[Approval]:
        return [approval for approval in self._charged() if approval.dataset in group]

    def has_conversion(self, digest: str, cap: Dataset) -> bool:
        return (digest, *cap.measure) in self._conversions

    def left(self, cap: Dataset, group: Collection[str]) -> Budget:
        """What the spending of `group` leaves of `cap`. Spending that cannot be said in its measure leaves no ε."""
        costs = [self._cost(a.dataset, a.epsilon, a.digest, cap) for a in self.studies(group)]
        epsilon = _decimal(cap.epsilon_cap) - sum(_decimal(cost) for cost in costs if cost is not None)
        delta = _decimal(cap.delta_cap) - sum(_decimal(approval.privacy.delta) for approval in self.studies(group))
        is_known = None not in costs
        for name in group:
            (more_epsilon, more_delta), own = self._unlisted[name], self.datasets[name]
            epsilon, delta = epsilon - more_epsilon, delta - more_delta
            # An ε that holds against more colluders holds against fewer.
            is_known &= not more_epsilon or (own.unit == cap.unit and own.colluders >= cap.colluders)
        return epsilon if is_known else min(epsilon, Fraction(0)), delta

    def left_after(self, name: str, epsilon: float, delta: float, digest: str | None = None) -> tuple[float, float]:
        """Without the study's `digest` this is a forecast, which takes `epsilon` for the charge to every cap."""
        group, after = self.group(name), []
        for cap in (self.datasets[member] for member in group):
            shared = f", which {name!r} shares since they have patients in common," * (cap.name != name)
            if cap.name in self.blocked:
                raise UserError(
                    f"This node was restored from a backup. First enter what {cap.name!r} has spent, even if that is "
                    f"0: dopafed node ledger --dataset {cap.name} --spent EPSILON --spent-delta DELTA\n"
                    "Count in what was spent on any dataset with patients in common that this node has forgotten."
                )
            if (cost := self._cost(name, epsilon, digest, cap) if digest else epsilon) is None:
                raise UserError(
                    f"The cap of {cap.name!r}{shared} is by patient, and this study protects only single images. "
                    'Ask the researcher for a study with unit = "patient".'
                )
            left = self.left(cap, group)
            if _decimal(cost) > left[0] or _decimal(delta) > left[1]:
                raise UserError(
                    f"The study costs ε = {cost:g} and δ = {delta:g}, but the cap of {cap.name!r}{shared} has only "
                    f"ε = {float(left[0]):g} and δ = {float(left[1]):g} left. "
                    "Ask the researcher for a study with a smaller budget."
                )
            after.append((left[0] - _decimal(cost), left[1] - _decimal(delta)))
        return float(min(left[0] for left in after)), float(min(left[1] for left in after))

    def check_spent(self, spent: Spent) -> None:
        epsilon, delta = self._own_spending(spent.dataset)
        if _decimal(spent.epsilon) < epsilon or _decimal(spent.delta) < delta:
            raise UserError(
                f"The ledger already shows ε = {float(epsilon)} and δ = {float(delta)} spent on {spent.dataset!r}. "
                "Enter the whole spending, that included."
            )

    def _cost(self, name: str, epsilon: float, digest: str, cap: Dataset) -> float | None:
        """The charge to `cap` of a study that costs the dataset `name` `epsilon`, or None if it has no bound there."""
        return epsilon if self.datasets[name].measure == cap.measure else self._conversions.get((digest, *cap.measure))

    def _own_spending(self, name: str) -> Budget:
        cap = self.datasets[name]
        epsilon, delta = self.left(cap, [name])
        return _decimal(cap.epsilon_cap) - epsilon, _decimal(cap.delta_cap) - delta


def _decimal(value: float) -> Fraction:
    """The number as it was typed, so that ten studies at 1e-5 fit a cap of 1e-4."""
    return Fraction(repr(value))
