"""What a study costs a cap."""

from dopafed_client.boundary.entries import Conversion, Dataset
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.home.folder import NodeHome
from dopafed_common.errors import UserError
from dopafed_common.privacy.accounting import round_up
from dopafed_common.study.guarantee import Guarantee, accounted, epsilon_against, guarantee
from dopafed_common.study.terms import Terms


def charge(terms: Terms, dataset: Dataset) -> float:
    """A study's ε in the cap's terms: at the cap's unit, and against the cap's number of colluders."""
    return _in_terms_of(dataset, terms, guarantee(terms))


def _in_terms_of(dataset: Dataset, terms: Terms, stated: Guarantee) -> float:
    if (dataset.unit, stated.unit) == ("patient", "image"):
        raise UserError(
            f"The cap of {dataset.name!r} is by patient, and this study protects only single images. "
            'Ask the researcher for a study with unit = "patient".'
        )
    if (dataset.unit, dataset.colluders) == (stated.unit, stated.colluders):
        return stated.epsilon
    # Taking away one image changes its patient's vector, which can move a sum twice as far as removing the patient.
    changed = epsilon_against(terms, dataset.colluders, replace=True) if dataset.unit != stated.unit else 0
    return round_up(max(changed, epsilon_against(terms, dataset.colluders)))


def record_conversions(
    home: NodeHome, ledger: Ledger, caps: list[Dataset], proposed: dict[str, str] | None = None
) -> None:
    """Account the studies on these datasets again for each cap that has another unit or other colluders.

    `proposed` gives the dataset of a further study by its digest. A study by image has no bound by patient, so it gets
    no conversion, and the ledger takes that as a cost without limit.
    """
    measures = {cap.name: cap.measure for cap in caps}
    studies = [(approval.digest, approval.dataset) for approval in ledger.caps().studies(measures)]
    for digest, name in [*studies, *(proposed or {}).items()]:
        for cap in caps:
            if cap.measure != measures[name] and not ledger.caps().has_conversion(digest, cap):
                terms = home.proposal(digest).terms
                if (cap.unit, terms.privacy.unit) != ("patient", "image"):
                    epsilon = _in_terms_of(cap, terms, accounted(terms))  # One that has run can no longer be refused.
                    ledger.record(Conversion(digest=digest, unit=cap.unit, colluders=cap.colluders, epsilon=epsilon))
