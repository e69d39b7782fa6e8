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
    Failure,
    Move,
    OtherNumbering,
    Overlap,
    Release,
    Restored,
    Spent,
)
from dopafed_common.errors import UserError
from dopafed_common.privacy.rules import RULES, Budget, Charge, RuleName, decimal, room_for
from dopafed_common.privacy.stage import Unit

# No study has a smaller δ, and the closed forms are not checked below it.
_LEAST_DELTA = 1e-12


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
        self._epsilons: dict[tuple[str, Measure], float] = {}
        """Each study's charge, in each measure that it has been accounted in."""
        self._begun: set[str] = set()
        self._unsure: set[str] = set()
        """Studies that a backup had only reserved. Others may have run in their place."""
        self._added_since_restore: set[str] = set()
        self._is_restored = False
        self._unlisted: dict[str, Budget] = defaultdict(lambda: (Fraction(0), Fraction(0)))
        """Spending that the operator entered, beyond that of the studies here."""

    def take(self, entry: Entry) -> None:
        match entry:
            case Dataset():
                self.datasets[entry.name] = entry
                if self._is_restored:  # It may have been added, and have spent, since the backup.
                    self.blocked.add(entry.name)
                    self._added_since_restore.add(entry.name)
            case Move():
                self.datasets[entry.dataset] = self.datasets[entry.dataset].model_copy(update={"path": entry.path})
            case Approval():
                self._epsilons[entry.digest, self._measure_on_record(entry.dataset)] = entry.epsilon
            case Release() | Failure():
                self._begun.add(entry.digest)
            case CapRule():
                self.rules[entry.dataset] = entry.rule
            case Restored():
                self._is_restored, self.blocked = True, set(self.datasets)
                self._unsure |= {approval.digest for approval in self._charged()} - self._begun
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
                self._epsilons[entry.digest, Measure(entry.unit, entry.colluders, entry.covered)] = entry.epsilon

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
        studies, rule = self.studies(group), None
        if cap.plain_sums or cap.delta_cap < _LEAST_DELTA:
            return ["sums"]
        if studies:  # A dataset that is new to patients who have been in a study takes the rule that they have.
            is_new = cap.name not in self.rules and not self.studies([cap.name])
            rule = self.rules.get(studies[0].dataset if is_new else cap.name, "sums")
        # Forgotten spending is known to be in covers only if its own dataset is known to have had the filter.
        forgotten = [self.rules.get(name) for name in group if any(self._forgotten(name))]
        if rule != "sums" and forgotten and {rule, *forgotten} != {"filter"}:
            return ["both"]
        return [rule] if rule else ["filter", "sums"]

    def may_have_changed_rule(self, name: str) -> bool:
        """Whether a history that this ledger has forgotten could have given the cap another rule than it has here."""
        has_rule = name in self.rules or bool(self.studies([name]))
        is_fixed = has_rule and any(approval.digest in self._begun for approval in self.studies(self.group(name)))
        return not self.datasets[name].plain_sums and (name in self._added_since_restore or not is_fixed)

    def balance(self, cap: Dataset, group: Collection[str] | None = None, rule: RuleName | None = None) -> Balance:
        """What the spending of its group comes to for `cap`. A cap with a choice of rules is shown with plain sums."""
        group = self.group(cap.name) if group is None else group
        balance = Balance(cap, rule or self.open_rules(cap, group)[-1], [])
        # The filter charges two small studies less than one of their sum, so what is uncertain is taken as one study.
        lumped = self._unsure if balance.measure.covered else set()
        found = [self.charge(one, balance.measure) for one in self.studies(group) if one.digest not in lumped]
        charges, is_known = [charge for charge in found if charge], None not in found
        for name in group:
            if any(lump := self._forgotten(name) if lumped else self._unlisted[name]):
                charges.append(Charge(*lump, is_sampled=True))
                # An ε that holds against more colluders holds against fewer.
                own = self.datasets[name]
                is_known &= not lump[0] or (own.unit == cap.unit and own.colluders >= cap.colluders)
        return balance._replace(charges=charges, is_known=is_known)

    def charge(self, approval: Approval, measure: Measure) -> Charge | None:
        """None if the ledger has no bound for the study in that measure."""
        epsilon = self._epsilons.get((approval.digest, measure))
        return None if epsilon is None else Charge.of(epsilon, approval.privacy.delta, approval.stages)

    def own_spending(self, name: str) -> Budget:
        """The plain sums of a dataset's own charges, whatever its rule."""
        return _added(self._unlisted[name], self.studies([name]))

    def check_rule(self, entry: CapRule) -> None:
        rules = self.open_rules(self.datasets[entry.dataset], self.group(entry.dataset))
        if entry.rule not in rules and not (entry.rule == "both" and self.may_have_changed_rule(entry.dataset)):
            raise UserError(f"The cap of {entry.dataset!r} has been charged, so its rule can no longer change.")

    def check_approval(self, approval: Approval) -> None:
        """The rules on record are those that will count once the study is charged."""
        group, own = self.group(approval.dataset), self._measure_on_record(approval.dataset)
        for cap in (self.datasets[name] for name in group):
            self.check_rule(entry := CapRule(dataset=cap.name, rule=self.rules.get(cap.name, "sums")))
            balance = self.balance(cap, group, entry.rule)
            stated = Charge.of(approval.epsilon, approval.privacy.delta, approval.stages)
            self.require_room(
                approval.dataset, balance, stated if balance.measure == own else self.charge(approval, balance.measure)
            )

    def require_room(self, name: str, balance: Balance, charge: Charge | None) -> None:
        """For a study on the dataset `name`."""
        cap = balance.cap
        shared = f", which {name!r} shares since they have patients in common," * (cap.name != name)
        if cap.name in self.blocked:
            raise UserError(
                f"This node was restored from a backup. First enter what {cap.name!r} has spent, even if that is "
                f"0: dopafed node ledger --dataset {cap.name} --spent EPSILON --spent-delta DELTA\n"
                "If this node has forgotten a dataset with patients in common, add it again, or count its spending in."
            )
        if charge is None:
            raise UserError(
                f"The cap of {cap.name!r}{shared} is by {cap.unit}, and this study has no bound in that unit. "
                f'Ask the researcher for a study with unit = "{cap.unit}".'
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

    def _forgotten(self, name: str) -> Budget:
        """The entered spending that no release here accounts for."""
        return _added(self._unlisted[name], [one for one in self.studies([name]) if one.digest in self._unsure])

    def _measure_on_record(self, name: str) -> Measure:
        return Balance(self.datasets[name], self.rules.get(name, "sums"), []).measure


def _added(budget: Budget, studies: Collection[Approval]) -> Budget:
    epsilon, delta = sum(decimal(one.epsilon) for one in studies), sum(decimal(one.privacy.delta) for one in studies)
    return budget[0] + epsilon, budget[1] + delta
