"""What a study costs, in the measure of each cap that it meets.

A study states its own ε, for its own unit and number of colluders. A cap may have another unit or number, and the
Gaussian filter needs the ε of the study's cover. So the study is accounted again in each cap's measure, and the ledger
records each such charge. docs/privacy.md has the rules under "The charge".
"""

from collections.abc import Iterable
from fractions import Fraction

from dopafed_client.boundary.caps import Caps, Measure
from dopafed_client.boundary.entries import Conversion, PatientGroup
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.home.folder import NodeFolder
from dopafed_common.privacy.accounting import round_up
from dopafed_common.privacy.rules import Charge
from dopafed_common.study.guarantee import accounted, covering_epsilon, epsilon_against
from dopafed_common.study.terms import Terms


def charge(terms: Terms, measure: Measure, *, all_real: bool = False) -> Charge | None:
    """Return a study's charge in a cap's measure, or None if it has no bound there.

    Only a study by patient has a bound in other units. A study by exam has none by image: one image less can move its
    exam to the held-out side, or to another teacher. With `all_real`, every listed hospital is taken to be real.
    """
    privacy = terms.privacy
    if privacy.unit not in ("patient", measure.unit):
        return None
    # One image or exam less changes its patient's vector, which can move a sum twice as far as removing the patient.
    neighbours = (False, True) if measure.unit != privacy.unit else (False,)
    if (measure.unit, measure.colluders) == (privacy.unit, privacy.colluders):
        epsilon = accounted(terms).epsilon
    else:
        epsilon = round_up(
            max(epsilon_against(terms, measure.colluders, replace=one, all_real=all_real) for one in neighbours)
        )
    # Without sampling, a study is its own cover.
    if measure.covered and Charge.of(epsilon, privacy.delta, terms.stages).is_sampled:
        for replace in neighbours:
            cover = covering_epsilon(terms, measure.colluders, replace=replace, all_real=all_real)
            epsilon = max(epsilon, round_up(cover))
    return Charge.of(epsilon, privacy.delta, terms.stages)


class Quote:
    """A proposed study's price. It remembers the measures that it was asked for, which an approval must record."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self.charges: dict[Measure, Charge | None] = {}

    def __call__(self, measure: Measure) -> Charge | None:
        if measure not in self.charges:
            self.charges[measure] = charge(self._terms, measure)
        return self.charges[measure]


def is_over_the_caps(terms: Terms, caps: Caps) -> bool:
    """Return whether no dataset has room for the study. The server is told this, and it depends on no patient."""
    quote = Quote(terms)
    return bool(caps.datasets) and not any(caps.room_for(caps.newcomer(name), quote) for name in caps.datasets)


def record_charge(ledger: Ledger, digest: str, measure: Measure, epsilon: Fraction) -> None:
    """Record a study's ε in a measure other than that of its own dataset's cap."""
    ledger.record(Conversion(digest=digest, epsilon=float(epsilon), **measure._asdict()))


def record_conversions(home: NodeFolder, ledger: Ledger, groups: Iterable[PatientGroup]) -> None:
    """Account each group's studies again for those of its caps that have another measure.

    A study that has no bound in a measure gets no entry, and the ledger takes that as a cost without limit.
    """
    caps = ledger.caps()
    needed = {
        (approval.digest, caps.empty(name).measure): approval
        for group in groups
        for approval in caps.studies_of(group).values()
        for name in group.caps
    }
    for (digest, measure), approval in sorted(needed.items(), key=lambda item: item[0]):
        if caps.price_of(approval)(measure) is None:
            cost = charge(home.proposal(digest).terms, measure)
            if cost:
                record_charge(ledger, digest, measure, cost.epsilon)
