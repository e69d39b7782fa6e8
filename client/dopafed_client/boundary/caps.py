"""What patients have left under their caps, as far as the ledger's entries say.

Each patient has one budget for life. It must stay within the cap of every dataset that they have ever been in. A cap
states ε in its own `Measure`, so a study has a `Price`, which gives its charge in any measure. A `Balance` adds up
prices under one cap, by that cap's rule. The ledger knows patients only as groups that have spent alike. Who is in
which group is worked out by `catalogue.budgets`.

Whether a study can be approved does not depend on those groups. It must fit the budget of a newcomer: a patient who
first appears in the dataset's latest version, whether or not there is one.

Where the node no longer knows whom a study was charged to, it charges more patients and never fewer:

- After a restore, every dataset is blocked until its spending is typed in or recovered from an export. That spending,
  and the studies that the backup had only reserved, count for everybody who is ever in the dataset.
- If a dataset's index is lost, its studies count for everybody who is ever in it.
- Until such a dataset has been read again, any patient of the hospital may have been in it.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import NamedTuple

from dopafed_client.boundary import entries
from dopafed_common.errors import UserError
from dopafed_common.privacy.rules import RULES, Budget, Charge, RuleName, decimal, room_for
from dopafed_common.privacy.stage import Unit

# No study has a smaller δ, and the closed forms are not checked below it.
_MIN_DELTA = 1e-12


class Measure(NamedTuple):
    """The terms in which a study's ε is stated for a cap. Charges in the same measure can be added as they are."""

    unit: Unit
    colluders: int
    covered: bool
    """Whether it is the ε of the study's Gaussian cover, as the filter needs."""

    @classmethod
    def of(cls, charge: entries.Priced | entries.Conversion) -> "Measure":
        """Return the measure in which a recorded charge is stated."""
        return cls(charge.unit, charge.colluders, charge.covered)

    def holds_for(self, other: "Measure") -> bool:
        """Return whether an ε in this measure is also a bound in `other`.

        An ε that holds against more colluders holds against fewer, and a cover's ε is at least the study's.
        """
        return self.unit == other.unit and self.colluders >= other.colluders and self.covered >= other.covered


Price = Callable[[Measure], Charge | None]
"""A function that returns a study's charge in a measure, or None if the study has no bound there."""


class Balance(NamedTuple):
    """One patient's spending under one cap."""

    cap: entries.Dataset
    rule: RuleName
    spending: list[Price]

    @property
    def measure(self) -> Measure:
        return Measure(self.cap.unit, self.cap.colluders, self.rule != "sums")

    @property
    def used(self) -> Fraction:
        """The share of the cap that is spent. Spending that has no bound in the cap's measure takes all of it."""
        charges = self._charges()
        if charges is None:
            return Fraction(1)
        used = max(RULES[self.rule].used(self._whole, charges))
        if used > 1 and len(charges) == 1 and self._fits_alone(self.spending[0]):
            return Fraction(1)
        return used

    @property
    def left(self) -> Budget:
        """What one more study, without sampling, could cost."""
        charges = self._charges()
        if charges is None:
            return Fraction(0), Fraction(0)
        return RULES[self.rule].left(self._whole, charges)

    def room_for(self, study: Price) -> int:
        """Return how many such studies still fit."""
        charges, charge = self._charges(), study(self.measure)
        if charges is None or charge is None:
            return 0
        room = room_for(self.rule, self._whole, charges, charge)
        # A first study that the filter would refuse may take the whole cap. The filter then admits no other.
        if not room and not charges and self._fits_alone(study):
            return 1
        return room

    def after(self, study: Price) -> "Balance":
        """Return the balance with one more study charged."""
        return self._replace(spending=[*self.spending, study])

    def _fits_alone(self, study: Price) -> bool:
        """Return whether the study's own ε and δ are within the cap."""
        charge = study(self.measure._replace(covered=False)) or study(self.measure)
        return charge is not None and room_for("sums", self._whole, [], charge) > 0

    def _charges(self) -> list[Charge] | None:
        """Return the spending in this cap's measure, or None if some of it has no bound there."""
        charges = [price(self.measure) for price in self.spending]
        known = [charge for charge in charges if charge]
        return known if len(known) == len(charges) else None

    @property
    def _whole(self) -> Budget:
        return decimal(self.cap.epsilon_cap), decimal(self.cap.delta_cap)


class Caps:
    """Every dataset's cap, and all that has been charged to it."""

    def __init__(self, charged: Callable[[], dict[int, entries.Approval]]) -> None:
        """Start with no dataset. `charged` returns the approvals that still count, by their serial numbers."""
        self.charged = charged
        self.datasets: dict[str, entries.Dataset] = {}
        self.versions: dict[str, entries.Version] = {}
        self.blocked: set[str] = set()
        """The datasets whose spending has yet to be entered after a restore."""
        self.other_numberings: dict[str, set[str]] = defaultdict(set)
        """For each dataset, the others in which the same id means another person."""
        self.budgets: entries.Budgets = {}
        """Each dataset's groups of patients, as the latest entry has counted them."""
        self._rules: dict[str, RuleName] = {}
        self._epsilons: dict[tuple[str, Measure], float] = {}
        """Each study's charge, in each measure that it has been accounted in."""
        self._begun: set[str] = set()
        """The digests of the studies that have spent a round."""
        self._unsure: set[int] = set()
        """Studies that a backup had only reserved. Others may have run in their place."""
        self._unlisted: dict[str, Budget] = defaultdict(lambda: (Fraction(0), Fraction(0)))
        """Spending that the operator entered, beyond that of the studies here."""
        self._recovered: dict[str, dict[str, entries.StudyCharge]] = defaultdict(dict)
        """By dataset and digest, the forgotten studies that an export has told of."""
        self.lost: set[int] = set()
        """Studies that count for everybody who is ever in their dataset, since its index was lost."""
        self._unread: set[str] = set()
        """Datasets that have not been read since a restore or a loss, and so may have had any patient."""
        self._has_sure_rule: set[str] | None = None
        """After a restore, the datasets whose rule no forgotten entry can have changed."""

    def take(self, entry: entries.Entry) -> None:
        """Apply an entry that is in the ledger."""
        match entry:
            case entries.Dataset():
                self.datasets[entry.name] = entry
                if self._has_sure_rule is not None:  # It may have been added, and have spent, since the backup.
                    self.blocked.add(entry.name)
            case entries.Version():
                self.versions[entry.dataset], self.budgets = entry, entry.budgets
                self._change(entry.dataset, reading=entry.reading)
                self._unread.discard(entry.dataset)
            case entries.Move():
                self._change(entry.dataset, path=entry.path)
            case entries.Approval():
                self._epsilons[entry.digest, self.empty(entry.dataset).measure] = entry.epsilon
                self.budgets = entry.budgets or self.budgets
            case entries.Exclusion():
                self.budgets = entry.budgets or self.budgets
            case entries.Conversion():
                self._epsilons[entry.digest, Measure.of(entry)] = entry.epsilon
            case entries.Release() | entries.Failure():
                self._begun.add(entry.digest)
            case entries.CapRule():
                self._rules[entry.dataset] = entry.rule
            case entries.OtherNumbering():
                self.other_numberings[entry.dataset].add(entry.other)
                self.other_numberings[entry.other].add(entry.dataset)
            case entries.Lost() if entry.index:
                self.lost |= self.studies(entry.dataset).keys()
                self._unread.add(entry.dataset)
            case entries.Restored():
                self._restore()
            case entries.Recovered():
                self._recover(entry)
            case entries.Spent():
                self._enter_spending(entry)

    def _enter_spending(self, entry: entries.Spent) -> None:
        """Take the operator's figures as the dataset's whole spending. What exceeds the known part is unlisted."""
        known_epsilon, known_delta = self.own_spending(entry.dataset)
        epsilon, delta = self._unlisted[entry.dataset]
        epsilon += decimal(entry.epsilon) - known_epsilon
        delta += decimal(entry.delta) - known_delta
        self._unlisted[entry.dataset] = epsilon, delta
        self.blocked.discard(entry.dataset)

    def _change(self, name: str, **fields: object) -> None:
        self.datasets[name] = self.datasets[name].model_copy(update=fields)

    def _restore(self) -> None:
        """Block every dataset, and stop relying on what entries after the backup could have changed."""
        charged = self.charged()
        self._unsure |= {number for number, approval in charged.items() if approval.digest not in self._begun}
        begun = {approval.dataset for approval in charged.values() if approval.digest in self._begun}
        self._has_sure_rule = (self.versions.keys() - self.blocked) | begun
        self.blocked, self._unread = set(self.datasets), set(self.datasets)

    def _recover(self, entry: entries.Recovered) -> None:
        """Take back the studies that an export tells of.

        Spending that the operator has typed in was said to be all, so these studies take the place of some of it.
        """
        name, before = entry.dataset, self.own_spending(entry.dataset)
        self._recovered[name] |= {study.digest: study for study in entry.studies}
        epsilon, delta = (
            max(typed - (now - earlier), decimal(filed))
            for typed, now, earlier, filed in zip(
                self._unlisted[name], self.own_spending(name), before, entry.unlisted, strict=True
            )
        )
        self._unlisted[name] = epsilon, delta
        self._begun.update(entry.begun)
        self._unsure -= {number for number, one in self.charged().items() if one.digest in entry.begun}
        if entry.is_complete:
            self.blocked.discard(name)

    def is_recovered(self, digest: str) -> bool:
        """Return whether an export has told of this study, which the ledger had forgotten."""
        return any(digest in studies for studies in self._recovered.values())

    def unlisted(self, name: str) -> Budget:
        """Return the (ε, δ) that a dataset has spent beyond the studies that the ledger can name."""
        return self._unlisted[name]

    def version_of(self, name: str) -> int:
        """Return the number of a dataset's latest version, which is 0 if it has no catalogue yet."""
        return self.versions[name].number if name in self.versions else 0

    def studies(self, name: str) -> dict[int, entries.Approval]:
        """Return the approvals on a dataset that still count, by their serial numbers."""
        return {number: approval for number, approval in self.charged().items() if approval.dataset == name}

    def newcomer(self, name: str) -> entries.PatientGroup:
        """Return the most that is known of a patient who first appears in the latest version, and nowhere else."""
        # Everybody in a dataset's first version inherits the studies that are older than its catalogue.
        latest = max(1, self.version_of(name))
        studies = [number for number, approval in self.studies(name).items() if max(1, approval.version) == latest]
        return entries.PatientGroup(datasets=[name], caps=[name], studies=studies, patients=0)

    def first_rule(self, name: str) -> RuleName | None:
        """Return the rule that a cap should take now, or None if it has one or has been charged by plain sums."""
        cap = self.datasets[name]
        if name in self._rules or self.studies(name) or any(self.own_spending(name)):
            return None
        return "sums" if cap.plain_sums or cap.delta_cap < _MIN_DELTA else "filter"

    def empty(self, name: str) -> Balance:
        """Return a dataset's cap with nothing spent."""
        cap = self.datasets[name]
        return Balance(cap, self._rules.get(name, "sums"), [])

    def studies_of(self, group: entries.PatientGroup) -> dict[int, entries.Approval]:
        """Return the studies that count for a group one by one."""
        datasets, own = {*group.datasets, *self._unread}, set(group.studies)
        return {
            number: approval
            for number, approval in self.charged().items()
            if number not in self._unsure and (number in own or (number in self.lost and approval.dataset in datasets))
        }

    def balances(self, group: entries.PatientGroup, *, is_alone: bool = False) -> list[Balance]:
        """Return what a group has spent under each of its caps.

        With `is_alone`, forgotten spending counts only if it is on one of the group's own datasets.
        """
        spending = [self.price_of(approval) for approval in self.studies_of(group).values()]
        datasets = group.datasets if is_alone else {*group.datasets, *self._unread}
        for name in sorted(datasets):
            spending += map(_price_of_recovered, self._recovered[name].values())
            if any(self.forgotten(name)):
                spending.append(self._price_of_forgotten(name))
        return [self.empty(name)._replace(spending=spending) for name in group.caps]

    def room_for(self, group: entries.PatientGroup, study: Price) -> int:
        """Return how many such studies each patient of a group can still pay for."""
        return min((balance.room_for(study) for balance in self.balances(group)), default=1)

    def price_of(self, approval: entries.Approval) -> Price:
        """Return an approved study's price. It has a bound only in the measures that the ledger has recorded."""

        def price(measure: Measure) -> Charge | None:
            epsilon = self._epsilons.get((approval.digest, measure))
            return None if epsilon is None else Charge.of(epsilon, approval.privacy.delta, approval.stages)

        return price

    def own_spending(self, name: str) -> Budget:
        """Return the plain sums of all charges on a dataset, which an operator enters after a restore."""
        epsilon, delta = _added(self._unlisted[name], self.studies(name).values())
        for study in self._recovered[name].values():
            epsilon, delta = epsilon + decimal(study.prices[0].epsilon), delta + decimal(study.delta)
        return epsilon, delta

    def study_charges(self, name: str) -> dict[str, entries.StudyCharge]:
        """Return each study on a dataset by its digest. The first price is the one in that dataset's own measure."""
        found, own = dict(self._recovered[name]), self.empty(name).measure
        for approval in self.studies(name).values():
            digest = approval.digest
            prices = {own: approval.epsilon}
            prices |= {measure: epsilon for (study, measure), epsilon in self._epsilons.items() if study == digest}
            found[digest] = entries.StudyCharge(
                digest=digest,
                delta=approval.privacy.delta,
                stages=approval.stages,
                prices=[entries.Priced(**measure._asdict(), epsilon=epsilon) for measure, epsilon in prices.items()],
            )
        return found

    def forgotten(self, name: str) -> Budget:
        """Return the spending that no release here accounts for. It counts for everybody who is ever in the dataset."""
        unsure = [approval for number, approval in self.studies(name).items() if number in self._unsure]
        return _added(self._unlisted[name], unsure)

    def _price_of_forgotten(self, name: str) -> Price:
        """Price all forgotten spending as one study, which the filter charges more than its parts."""
        own, charge = self.empty(name).measure, Charge(*self.forgotten(name), is_sampled=True)

        def price(measure: Measure) -> Charge | None:
            return charge if own.holds_for(measure) or not charge.epsilon else None

        return price

    def may_have_had_another_rule(self, name: str) -> bool:
        """Return whether entries that this ledger has forgotten could have given the cap another rule."""
        is_sure = self._has_sure_rule is None or name in self._has_sure_rule
        return not (is_sure or self.datasets[name].plain_sums or self.empty(name).rule == "both")

    def check_rule(self, entry: entries.CapRule) -> None:
        """Refuse another rule for a cap that has been charged. To keep to both rules is always allowed."""
        if entry.rule not in ("both", self.empty(entry.dataset).rule) and self.studies(entry.dataset):
            raise UserError(f"The cap of {entry.dataset!r} has been charged, so its rule can no longer change.")

    def check_approval(self, approval: entries.Approval, number: int) -> None:
        """Refuse an approval that a newcomer could not pay for, or that is charged to a group which cannot."""
        name = approval.dataset
        if approval.version != self.version_of(name):
            raise UserError(f"The catalogue of {name!r} is at version {self.version_of(name)}. Approve again.")
        own, recorded = self.empty(name).measure, self.price_of(approval)

        def price(measure: Measure) -> Charge | None:
            if measure == own:
                return Charge.of(approval.epsilon, approval.privacy.delta, approval.stages)
            return recorded(measure)

        self.require_room(name, price, is_alone=not approval.version)
        for group in itertools.chain.from_iterable(approval.budgets.values()):
            if number in group.studies and not self.room_for(group, price):
                raise UserError(f"The study is charged to {group.patients:,} patients who cannot pay for it.")

    def require_room(self, name: str, study: Price, *, is_alone: bool = False) -> None:
        """Refuse a study on a dataset for a reason that follows from the ledger's versions and studies alone.

        `is_alone` is for an approval without a catalogue, which answered only for its own dataset.
        """
        all_blocked = self.blocked & {name} if is_alone else self.blocked
        if all_blocked:
            blocked = min(all_blocked)
            raise UserError(
                f"This node was restored from a backup. First enter what {blocked!r} has spent, even if that is "
                f"0: dopafed node ledger --dataset {blocked} --spent EPSILON --spent-delta DELTA\n"
                "Or take it from a filed export: dopafed node ledger --from-export FILE\n"
                "If this node has forgotten a dataset with patients in common, add it again, or count its spending in."
            )
        (balance,) = self.balances(self.newcomer(name), is_alone=is_alone)
        if study(balance.measure) is None:
            raise UserError(
                f"The cap of {name!r} is by {balance.cap.unit}, and this study has no bound in that unit. "
                f'Ask the researcher for a study with unit = "{balance.cap.unit}".'
            )
        if balance.room_for(study):
            return
        cap, share = balance.cap, self.empty(name).after(study).used
        if share > 1:
            raise UserError(
                f"The study is over the cap of {name!r}. It needs more than a {cap.unit}'s whole budget, which is "
                f"ε = {cap.epsilon_cap:g} and δ = {cap.delta_cap:g}. Ask the researcher for a smaller study."
            )
        left = 1 - min(balance.used, Fraction(1))
        raise UserError(
            f"The study is over the cap of {name!r}. It takes {percent(share)} of a budget, and each {cap.unit} there "
            f"has only {percent(left)} left, or less. Ask the researcher for a smaller study, or bring in new "
            f"{cap.unit}s with `dopafed node update {name}`."
        )

    def check_spent(self, spent: entries.Spent) -> None:
        """Refuse figures that are lower than what the ledger shows already."""
        epsilon, delta = self.own_spending(spent.dataset)
        if decimal(spent.epsilon) < epsilon or decimal(spent.delta) < delta:
            raise UserError(
                f"The ledger already shows ε = {float(epsilon)} and δ = {float(delta)} spent on {spent.dataset!r}. "
                "Enter the whole spending, that included."
            )


def _price_of_recovered(study: entries.StudyCharge) -> Price:
    def price(measure: Measure) -> Charge | None:
        bounds = [one.epsilon for one in study.prices if Measure.of(one).holds_for(measure)]
        return Charge.of(min(bounds), study.delta, study.stages) if bounds else None

    return price


def percent(share: Fraction | float) -> str:
    """Format a share of a budget, which is the one measure that operators are shown."""
    return f"{float(share):.1%}"


def _added(budget: Budget, studies: Iterable[entries.Approval]) -> Budget:
    epsilon, delta = budget
    for approval in studies:
        epsilon, delta = epsilon + decimal(approval.epsilon), delta + decimal(approval.privacy.delta)
    return epsilon, delta
