"""What a cap has left, in words for a data-protection officer."""

import math
from fractions import Fraction

from dopafed_client.boundary.caps import Balance, Caps
from dopafed_client.consent.charges import Quote
from dopafed_common.privacy.rules import RuleName

RULES_IN_WORDS: dict[RuleName, str] = {
    "sums": "plain sums of ε and δ",
    "filter": "the Gaussian filter, under which studies together cost less than the sum of their ε",
    "both": "both plain sums and the Gaussian filter, since the rule that it had before a restore is unknown",
}
_NUMBERS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def further_studies(caps: Caps, name: str) -> tuple[int, str] | None:
    """How many more studies like the last one fit every cap of the dataset's group, and that study's name."""
    group = caps.group(name)
    if not (studies := caps.studies(group)):
        return None
    balances = [caps.balance(caps.datasets[member], group) for member in group]
    charges = [caps.charge(studies[-1], balance.measure) for balance in balances]
    rooms = [balance.room_for(charge) if charge else 0 for balance, charge in zip(balances, charges, strict=True)]
    return min(rooms), studies[-1].study


def allowance(caps: Caps, name: str) -> list[str]:
    balance, (epsilon, delta) = caps.balance(caps.datasets[name]), caps.own_spending(name)
    if not balance.used:
        return ["Nothing of the cap is spent."]
    further = further_studies(caps, name)
    return [
        _used(balance) + (f" There is room for {_more(further[0])} like {further[1]}." if further else ""),
        f"The cap is charged by {RULES_IN_WORDS[balance.rule]}.",
        f"This dataset's own charges add up to ε = {float(epsilon):g} and δ = {float(delta):g}. "
        "Those are the figures to enter after a restore.",
    ]


def over_the_cap(caps: Caps, name: str) -> str | None:
    """No approval can cause it, but spending that comes to light later can."""
    balance = caps.balance(caps.datasets[name])
    if balance.used <= 1:
        return None
    return (
        f"OVER THE CAP: {percent(balance.used)} of it is spent, so the patients of {name} are protected less than "
        "the cap promises. That follows from spending that was entered after a restore, or from patients in common "
        "with another dataset. No further study can be approved on it."
    )


def quoted(quotes: list[Quote]) -> str:
    """The study's charge to its dataset, and what it would leave of the tightest cap that it counts against."""
    cost, tightest = quotes[0].charge, max(quotes, key=lambda quote: quote.after.used)
    epsilon, delta = (min(float(quote.after.left[place]) for quote in quotes) for place in (0, 1))
    return (
        f"ε = {float(cost.epsilon):g} and δ = {float(cost.delta):g}. With it, {percent(tightest.after.used)} of the "
        f"cap would be spent, which leaves room for {_more(min(quote.further for quote in quotes))} like this one. "
        f"One study by itself could then cost ε = {epsilon:g} and δ = {delta:g}."
    )


def _used(balance: Balance) -> str:
    return f"{percent(balance.used)} of the cap is spent." if balance.is_known else "Nothing of the cap is left."


def percent(share: Fraction | float) -> str:
    return f"{math.ceil(100 * share)}%"


def _more(count: int) -> str:
    return f"{_NUMBERS[count] if count < len(_NUMBERS) else f'{count:,}'} more {'study' if count == 1 else 'studies'}"
