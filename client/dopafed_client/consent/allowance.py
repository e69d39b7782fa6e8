"""What the patients of a dataset have left, for a data-protection officer. The one measure is the share of a budget."""

from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

from dopafed_client.boundary.caps import Caps, Price, percent
from dopafed_client.boundary.entries import Approval, PatientGroup
from dopafed_common.privacy.rules import RuleName

RULES_IN_WORDS: dict[RuleName, str] = {
    "sums": "plain sums of ε and δ",
    "filter": "the Gaussian filter, under which studies together cost less than the sum of their ε",
    "both": "both plain sums and the Gaussian filter, since the rule that it had before a restore is unknown",
}
_NUMBERS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SHARES_SHOWN = 8


@dataclass(frozen=True)
class Allowance:
    """One dataset's patients and their budgets, as the ledger has them."""

    caps: Caps
    name: str

    @property
    def patients(self) -> int | None:
        """How many patients the latest version has, or None if there is no version yet."""
        groups = self.caps.budgets.get(self.name)
        return None if groups is None else sum(group.patients for group in groups)

    @property
    def groups(self) -> list[PatientGroup]:
        """The groups of patients who have spent alike. Without any, a newcomer stands for them."""
        return self.caps.budgets.get(self.name) or [self.caps.newcomer(self.name)]

    @property
    def latest_study(self) -> Approval | None:
        """The latest study on this dataset, or else the latest that any of its patients have paid for."""
        studies = self.caps.studies(self.name)
        if not studies:
            for group in self.groups:
                studies |= self.caps.studies_of(group)
        return studies[max(studies)] if studies else None

    def share_spent(self, group: PatientGroup | None = None) -> Fraction:
        """Return what a group has spent of its tightest cap, or else the most that any patient has."""
        groups = [group] if group else self.groups
        return max(balance.used for one in groups for balance in self.caps.balances(one))

    def share_of(self, study: Price) -> Fraction:
        """Return how much of the dataset's cap a study takes."""
        return self.caps.empty(self.name).after(study).used

    def room_for(self, study: Price) -> int:
        """Return how many such studies the patients with the most left could still be in."""
        most = max(self.caps.room_for(group, study) for group in self.groups)
        return min(most, self.caps.room_for(self.caps.newcomer(self.name), study))

    def who_can_pay(self, study: Price) -> int:
        """Return how many patients can pay for a study."""
        return sum(group.patients for group in self.groups if self.caps.room_for(group, study))

    def with_budget(self) -> int | None:
        """Return how many patients could pay for the latest study again, or before any, have anything left."""
        if self.patients is None:
            return None
        if self.latest_study:
            return self.who_can_pay(self.caps.price_of(self.latest_study))
        return sum(group.patients for group in self.groups if self.share_spent(group) < 1)

    def counted(self, count: int) -> str:
        """Return a count with the cap's unit, such as `3 patients`."""
        return f"{count:,} {self.caps.datasets[self.name].unit}{'s' * (count != 1)}"

    def in_words(self) -> list[str]:
        """Say how many patients there are, what they have spent, and how many could take part again."""
        latest, patients = self.latest_study, self.patients
        if patients is None:
            return [
                f"It has no catalogue yet. Read it with `dopafed node update {self.name}`. Everybody in it will then "
                f"have spent {percent(self.share_spent())} of their budget."
            ]
        by_share: Counter[str] = Counter()
        for group in sorted(self.groups, key=self.share_spent, reverse=True):
            by_share[percent(self.share_spent(group))] += group.patients
        shares = [f"{share} by {self.counted(count)}" for share, count in by_share.items()]
        if len(shares) > _SHARES_SHOWN:
            shares[_SHARES_SHOWN:] = [f"less by {self.counted(sum(list(by_share.values())[_SHARES_SHOWN:]))}"]
        lines = [f"Version {self.caps.version_of(self.name)} of its catalogue has {self.counted(patients)}."]
        lines.append(f"Budget spent: {', '.join(shares)}." if self.share_spent() else "Nobody has spent anything.")
        if latest:
            price = self.caps.price_of(latest)
            able = self.who_can_pay(price)
            lines.append(
                f"{self.counted(able)} can take part in another study like {latest.study}, and {patients - able:,} "
                f"have no budget left for it. There is room for {_more(self.room_for(price))} like it."
            )
        return lines

    def quoted(self, study: Price) -> str:
        """Say what a proposed study would mean for these patients."""
        unit, patients, able = self.caps.datasets[self.name].unit, self.patients, self.who_can_pay(study)
        cost = f"The study takes {percent(self.share_of(study))} of each {unit}'s budget."
        if patients is None:
            return f"{cost} Before you can approve it, read the dataset with `dopafed node update {self.name}`."
        noise = "" if able else " This hospital would send only noise."
        return (
            f"{cost} Of {self.counted(patients)}, {able:,} can take part and {patients - able:,} have no budget left "
            f"for it.{noise} It leaves room for {_more(max(0, self.room_for(study) - 1))} like this one."
        )

    def charged(self, approval: Approval, number: int) -> str:
        """Say what an approved study has cost, and whom."""
        share = percent(self.share_of(self.caps.price_of(approval)))
        if not approval.version:
            return f"{share} of the budget of everybody in the dataset"
        count = sum(group.patients for group in approval.budgets[self.name] if number in group.studies)
        return f"{share} of the budget of {self.counted(count)} of version {approval.version}"

    def over_the_cap(self) -> str | None:
        """Return a warning if patients are over the cap, or None. Only spending that comes to light later causes it."""
        if self.share_spent() <= 1:
            return None
        count = sum(group.patients for group in self.groups if self.share_spent(group) > 1)
        who = "its patients" if self.patients is None else self.counted(count)
        return (
            f"OVER THE CAP: up to {percent(self.share_spent())} of it is spent, so {who} of {self.name} are protected "
            "less than the cap promises. That follows from spending that was entered after a restore, or from "
            "studies on another dataset. No further study reads them."
        )


def _more(count: int) -> str:
    number = _NUMBERS[count] if count < len(_NUMBERS) else f"{count:,}"
    return f"{number} more study" if count == 1 else f"{number} more studies"
