"""What a study costs a cap, and which rule a cap takes with its first study."""

from collections.abc import Iterator
from typing import NamedTuple

from dopafed_client.boundary.caps import Balance, Caps, Measure
from dopafed_client.boundary.entries import CapRule, Conversion, Dataset
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.home.folder import NodeFolder, NodeHome
from dopafed_common.privacy.accounting import round_up
from dopafed_common.privacy.rules import Charge
from dopafed_common.study.guarantee import accounted, covering_epsilon, epsilon_against, guarantee
from dopafed_common.study.terms import Study, Terms


class Quote(NamedTuple):
    """What a proposed study would mean for one cap."""

    before: Balance
    charge: Charge

    @property
    def after(self) -> Balance:
        return self.before._replace(charges=[*self.before.charges, self.charge])

    @property
    def further(self) -> int:
        """How many more studies like it would fit."""
        return self.after.room_for(self.charge)


def charge(terms: Terms, measure: Measure) -> Charge | None:
    """A study's cost at a cap's unit and against its colluders. Only a study by patient has a bound in other units.

    A study by exam has none by image: one image less can move its exam to the held-out side, or to another teacher.
    """
    privacy = terms.privacy
    if privacy.unit not in ("patient", measure.unit):
        return None
    # One image or exam less changes its patient's vector, which can move a sum twice as far as removing the patient.
    neighbours = (False, True) if measure.unit != privacy.unit else (False,)
    if (measure.unit, measure.colluders) == (privacy.unit, privacy.colluders):
        epsilon = accounted(terms).epsilon
    else:
        epsilon = round_up(max(epsilon_against(terms, measure.colluders, replace=one) for one in neighbours))
    # Without sampling, a study is its own cover.
    if measure.covered and Charge.of(epsilon, privacy.delta, terms.stages).is_sampled:
        epsilon = max(
            epsilon, *(round_up(covering_epsilon(terms, measure.colluders, replace=one)) for one in neighbours)
        )
    return Charge.of(epsilon, privacy.delta, terms.stages)


def quotes(terms: Terms, caps: Caps, name: str) -> list[Quote]:
    """For each cap that a study on this dataset counts against, its own first. It raises unless they all have room.

    A cap that has a choice takes the filter, unless plain sums hold more studies like this one.
    """
    guarantee(terms)
    group, found = caps.group(name), []
    for cap in (caps.datasets[member] for member in group):
        balances = [caps.balance(cap, group, rule) for rule in caps.open_rules(cap, group)]
        offers = [(balance, charge(terms, balance.measure)) for balance in balances]
        rooms = [balance.room_for(cost) if cost else 0 for balance, cost in offers]
        balance, cost = offers[rooms.index(max(rooms)) if any(rooms) else -1]
        caps.require_room(name, balance, cost)
        assert cost is not None
        found.append(Quote(balance, cost))
    return found


def is_over_own_caps(home: NodeFolder, terms: Terms, caps: Caps) -> bool:
    """Whether no dataset could pay for the study, even if it shared its cap with no other.

    The server is told this without a person's say, and can try one budget after another. One patient in common can make
    two datasets share their caps and their rule. So where there are several, each is tried alone and under either rule.
    """

    def balances(cap: Dataset) -> Iterator[Balance]:
        if len(caps.datasets) == 1:
            yield from (caps.balance(cap, rule=rule) for rule in caps.open_rules(cap, [cap.name]))
            return
        studies = [home.proposal(approval.digest).terms for approval in caps.studies([cap.name])]
        for empty in [Balance(cap, "sums", []), Balance(cap, "filter", [])][: 2 - cap.plain_sums]:
            yield empty._replace(charges=[cost for study in studies if (cost := charge(study, empty.measure))])

    def has_room(balance: Balance) -> bool:
        return (cost := charge(terms, balance.measure)) is not None and balance.room_for(cost) > 0

    return bool(caps.datasets) and not any(has_room(one) for cap in caps.datasets.values() for one in balances(cap))


def record_quotes(ledger: Ledger, study: Study, found: list[Quote]) -> None:
    """Record what the ledger needs before it can check the study's approval: each cap's rule, and each charge."""
    for quote in found:
        _record_rule(ledger, quote.before)
    for measure, cost in {quote.before.measure: quote.charge for quote in found}.items():
        if measure != found[0].before.measure:
            ledger.record(Conversion(digest=study.digest, epsilon=float(cost.epsilon), **measure._asdict()))


def record_rules(ledger: Ledger, group: list[str]) -> None:
    """Record the rule of each cap that has come to share patients who have been in a study."""
    if (caps := ledger.caps()).studies(group):
        for name in group:
            _record_rule(ledger, caps.balance(caps.datasets[name], group))


def _record_rule(ledger: Ledger, balance: Balance) -> None:
    name, caps = balance.cap.name, ledger.caps()
    if caps.rules.get(name, "sums" if caps.studies([name]) else None) != balance.rule:
        ledger.record(CapRule(dataset=name, rule=balance.rule))


def record_conversions(home: NodeHome, ledger: Ledger, group: list[str], *new: Dataset) -> None:
    """Account the studies of a group again for each of its caps, and any `new` one, that has another measure.

    A study that has no bound in a measure gets no conversion, and the ledger takes that as a cost without limit.
    """
    caps = ledger.caps()
    measures = {caps.balance(cap, group).measure for cap in (*new, *(caps.datasets[name] for name in group))}
    for approval in caps.studies(group):
        for measure in sorted(measures):
            if not caps.charge(approval, measure) and (cost := charge(home.proposal(approval.digest).terms, measure)):
                ledger.record(Conversion(digest=approval.digest, epsilon=float(cost.epsilon), **measure._asdict()))
