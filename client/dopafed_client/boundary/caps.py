"""What each dataset's cap has left.

Datasets that have a patient in common form a group, directly or through others. Every study on a group counts against
the cap of each dataset in it, in that cap's own measure. So no patient spends more than any cap that covers them. A cap
adds its studies up by one rule, which can change only while it is charged with none.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from fractions import Fraction
from typing import NamedTuple

from dopafed_client.boundary.entries import (
    Approval,
    CapRule,
    Conversion,
    Dataset,
    Entry,
    OtherNumbering,
    Overlap,
    Restored,
    Spent,
)
from dopafed_common.errors import UserError
from dopafed_common.privacy.rules import RULES, Budget, Charge, RuleName, decimal, room_for
from dopafed_common.privacy.stage import Unit


class Measure(NamedTuple):
    """The terms in which a study's ε is stated for a cap. Charges in the same measure can be added as they are."""

    unit: Unit
    colluders: int
    covered: bool
    """Whether it is the ε of the study's Gaussian cover, as the filter needs."""


class Balance(NamedTuple):
    cap: Dataset
    rule: RuleName
    charges: list[Charge]
    is_known: bool = True
    """Spending that cannot be said in the cap's measure leaves no ε."""

    @property
    def measure(self) -> Measure:
        return Measure(self.cap.unit, self.cap.colluders, self.rule != "sums")

    @property
    def left(self) -> Budget:
        epsilon, delta = RULES[self.rule].left(self._whole, self.charges)
        return epsilon if self.is_known else min(epsilon, Fraction(0)), delta

    @property
    def used(self) -> Fraction:
        """The share of the cap that is spent."""
        return max(*RULES[self.rule].used(self._whole, self.charges), Fraction(not self.is_known))

    def room_for(self, study: Charge) -> int:
        return room_for(self.rule, self._whole, self.charges, study) if self.is_known else 0

    @property
    def _whole(self) -> Budget:
        return decimal(self.cap.epsilon_cap), decimal(self.cap.delta_cap)


class Caps:
    def __init__(self, charged: Callable[[], list[Approval]]) -> None:
        self._charged = charged
        self.datasets: dict[str, Dataset] = {}
        self.blocked: set[str] = set()
        self.overlaps: dict[str, set[str]] = defaultdict(set)
        self.other_numberings: dict[str, set[str]] = defaultdict(set)
        self.rules: dict[str, RuleName] = {}
        """Those on record. A dataset that has studies and no rule keeps plain sums."""
        self._conversions: dict[tuple[str, Measure], float] = {}
        self._is_restored = False
        self._unlisted: dict[str, Budget] = defaultdict(lambda: (Fraction(0), Fraction(0)))
        """Spending that the operator entered, beyond that of the studies here."""

    def take(self, entry: Entry) -> None:
        match entry:
            case Dataset():
                self.datasets[entry.name] = entry
                if self._is_restored:  # It may have been added, and have spent, since the backup.
                    self.blocked.add(entry.name)
            case CapRule():
                self.rules[entry.dataset] = entry.rule
            case Restored():
                self._is_restored, self.blocked = True, set(self.datasets)
            case Spent():
                (epsilon, delta), before = self.own_spending(entry.dataset), self._unlisted[entry.dataset]
                more = decimal(entry.epsilon) - epsilon, decimal(entry.delta) - delta
                self._unlisted[entry.dataset] = before[0] + more[0], before[1] + more[1]
                self.blocked.discard(entry.dataset)
            case Overlap() | OtherNumbering():
                pairs = self.overlaps if isinstance(entry, Overlap) else self.other_numberings
                pairs[entry.dataset].add(entry.other)
                pairs[entry.other].add(entry.dataset)
            case Conversion():
                self._conversions[entry.digest, Measure(entry.unit, entry.colluders, entry.covered)] = entry.epsilon

    def group(self, *names: str) -> list[str]:
        """These datasets first, and then all that share a cap with them."""
        group = list(names)
        for name in group:
            group += sorted(self.overlaps[name] - self.other_numberings[name] - set(group))
        return group

    def studies(self, group: Collection[str]) -> list[Approval]:
        return [approval for approval in self._charged() if approval.dataset in group]

    def open_rules(self, cap: Dataset, group: Collection[str]) -> list[RuleName]:
        """The rules that `cap` may have. There is a choice only while its group has spent and reserved nothing."""
        studies = self.studies(group)
        if cap.plain_sums:
            return ["sums"]
        if not studies:
            return ["both"] if any(any(self._unlisted[name]) for name in group) else ["filter", "sums"]
        if cap.name in self.rules or self.studies([cap.name]):
            return [self.rules.get(cap.name, "sums")]
        return [self.rules.get(studies[0].dataset, "sums")]  # It is new to patients whose rule was chosen already.

    def balance(self, cap: Dataset, group: Collection[str] | None = None, rule: RuleName | None = None) -> Balance:
        """What the spending of its group comes to for `cap`. A cap with a choice of rules is shown with plain sums."""
        group = self.group(cap.name) if group is None else group
        balance = Balance(cap, rule or self.open_rules(cap, group)[-1], [])
        found = [self.charge(approval, balance.measure) for approval in self.studies(group)]
        charges, is_known = [charge for charge in found if charge], None not in found
        for name in group:
            if any(unlisted := self._unlisted[name]):
                charges.append(Charge(*unlisted, is_sampled=True))
                # An ε that holds against more colluders holds against fewer, and a cover's ε holds without the filter.
                own, wanted = self._measure_of(name), balance.measure
                suits = own.unit == wanted.unit and own.colluders >= wanted.colluders and own.covered >= wanted.covered
                is_known &= suits or not unlisted[0]
        return balance._replace(charges=charges, is_known=is_known)

    def charge(self, approval: Approval, measure: Measure) -> Charge | None:
        """None if the ledger has no bound for the study in that measure."""
        is_own = self._measure_of(approval.dataset) == measure
        epsilon = approval.epsilon if is_own else self._conversions.get((approval.digest, measure))
        return None if epsilon is None else Charge.of(epsilon, approval.privacy.delta, approval.stages)

    def own_spending(self, name: str) -> Budget:
        """The plain sums of a dataset's own charges, whatever its rule."""
        studies, (epsilon, delta) = self.studies([name]), self._unlisted[name]
        epsilon += sum(decimal(approval.epsilon) for approval in studies)
        return epsilon, delta + sum(decimal(approval.privacy.delta) for approval in studies)

    def check_rule(self, entry: CapRule) -> None:
        if entry.rule not in self.open_rules(self.datasets[entry.dataset], self.group(entry.dataset)):
            raise UserError(f"The cap of {entry.dataset!r} has been charged, so its rule can no longer change.")

    def check_approval(self, approval: Approval) -> None:
        """The rules on record are those that will count once the study is charged."""
        group, own = self.group(approval.dataset), self._measure_on_record(approval.dataset)
        for cap in (self.datasets[name] for name in group):
            self.check_rule(entry := CapRule(dataset=cap.name, rule=self.rules.get(cap.name, "sums")))
            balance = self.balance(cap, group, entry.rule)
            cost = (
                approval.epsilon
                if balance.measure == own
                else self._conversions.get((approval.digest, balance.measure))
            )
            charge = None if cost is None else Charge.of(cost, approval.privacy.delta, approval.stages)
            self.require_room(approval.dataset, balance, charge)

    def require_room(self, name: str, balance: Balance, charge: Charge | None) -> None:
        """For a study on the dataset `name`."""
        cap = balance.cap
        shared = f", which {name!r} shares since they have patients in common," * (cap.name != name)
        if cap.name in self.blocked:
            raise UserError(
                f"This node was restored from a backup. First enter what {cap.name!r} has spent, even if that is "
                f"0: dopafed node ledger --dataset {cap.name} --spent EPSILON --spent-delta DELTA\n"
                "Count in what was spent on any dataset with patients in common that this node has forgotten."
            )
        if charge is None:
            raise UserError(
                f"The cap of {cap.name!r}{shared} is by patient, and this study protects only single images. "
                'Ask the researcher for a study with unit = "patient".'
            )
        if not balance.room_for(charge):
            epsilon, delta = balance.left
            is_for_tail = charge.epsilon <= epsilon and charge.delta <= delta
            raise UserError(
                f"The study costs ε = {float(charge.epsilon):g} and δ = {float(charge.delta):g}, but the cap of "
                f"{cap.name!r}{shared} has only ε = {float(epsilon):g} and δ = {float(delta):g} left"
                f"{', for a study that does not sample its patients' * is_for_tail}. "
                "Ask the researcher for a study with a smaller budget."
            )

    def check_spent(self, spent: Spent) -> None:
        epsilon, delta = self.own_spending(spent.dataset)
        if decimal(spent.epsilon) < epsilon or decimal(spent.delta) < delta:
            raise UserError(
                f"The ledger already shows ε = {float(epsilon)} and δ = {float(delta)} spent on {spent.dataset!r}. "
                "Enter the whole spending, that included."
            )

    def _measure_of(self, name: str) -> Measure:
        cap = self.datasets[name]
        return Balance(cap, self.open_rules(cap, self.group(name))[-1], []).measure

    def _measure_on_record(self, name: str) -> Measure:
        return Balance(self.datasets[name], self.rules.get(name, "sums"), []).measure
