"""`node ledger --html`: a page for the data-protection officer to file."""

from datetime import UTC, datetime
from typing import Any

from dopafed_client.boundary.caps import percent
from dopafed_client.boundary.chain import Link
from dopafed_client.boundary.entries import Entry
from dopafed_client.boundary.standing import Account, Standing
from dopafed_client.catalogue.skipped import skipped_in_words
from dopafed_client.consent import statement
from dopafed_client.consent.allowance import RULES_IN_WORDS, Allowance
from dopafed_client.consent.page_wording import for_a_page
from dopafed_client.consent.statement import charge_of, failed_rounds, notices, release_times, state_of, study_label
from dopafed_client.home.folder import NodeHome
from dopafed_common.identity.keys import public_identity
from dopafed_common.reports.rendering import render
from dopafed_common.study.describe import facts


def ledger_page(home: NodeHome) -> str:
    """Return the page as HTML. It holds no patient id or image name."""
    with home.ledger() as ledger:
        entries = ledger.entries()
        found, (length, head) = budgets(ledger, entries), ledger.head()
        spending = {name: tuple(map(float, ledger.caps().own_spending(name))) for name in ledger.datasets()}
        studies = [_study(home, ledger, entries, account) for account in list(ledger.accounts().values())]
    return render(
        "dopafed_client.consent",
        "ledger.html",
        hospital=home.membership.hospital,
        fingerprint=public_identity(home.identity),
        now=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        budgets=found,
        studies=studies,
        spending=spending,
        decisions=[statement.HEADER, *statement.decisions(entries)],
        length=length,
        head=head,
    )


def budgets(ledger: Standing, entries: list[tuple[Link, Entry]]) -> list[dict[str, Any]]:
    """Return each dataset's figures, sentences and warnings, for this page and the console's."""
    caps, found = ledger.caps(), []
    for name, dataset in caps.datasets.items():
        allowance = Allowance(caps, name)
        warnings = notices(ledger, entries, name)
        if dataset.unit != "patient":
            warnings.append(f"This cap is by {dataset.unit}. A patient with several {dataset.unit}s is protected less.")
        if ledger.is_blocked(name):
            warnings.append(
                "Blocked since a restore from backup, until its spending is entered. "
                "More may have been spent than is shown."
            )
        patients, able, units = allowance.patients, allowance.with_budget(), f"{dataset.unit.capitalize()}s"
        figures: dict[str, object] = {"Most spent of a budget": percent(allowance.share_spent())}
        if patients is not None and able is not None:
            figures = {
                units: f"{patients:,}",
                "Can take part": f"{able:,}",
                "No budget left": f"{patients - able:,}",
            } | figures
        cap = (
            f"Each {dataset.unit}'s budget is ε = {dataset.epsilon_cap:g} and δ = {dataset.delta_cap:g} for life, "
            f"against the server with {dataset.colluders} of the hospitals. It is charged by "
            f"{RULES_IN_WORDS[caps.empty(name).rule]}."
        )
        words = [cap, *map(for_a_page, allowance.in_words())]
        found.append({"dataset": dataset, "figures": figures, "words": words, "notices": warnings})
    return found


def _study(home: NodeHome, ledger: Standing, entries: list[tuple[Link, Entry]], account: Account) -> dict[str, Any]:
    approval, privacy, digest = account.approval, account.approval.privacy, account.approval.digest
    terms, times, failed = home.proposal(digest).terms, release_times(entries, digest), failed_rounds(entries, digest)
    claim = f"ε = {privacy.epsilon:g} by {privacy.unit}, against the server with {privacy.colluders} of the hospitals"
    trust = ", if the operator of its Flower SuperLink shipped dopafed's code" if terms.superlink else ""
    rows = [
        ("State", state_of(account)),
        ("Charged", charge_of(ledger, account)),
        *(("Examples", words) for words in skipped_in_words(approval)),
        ("Its claim", claim + trust),
        *facts(terms).items(),
        _shared(account, f"the server, and {', '.join(terms.hospitals)}"),
        *((f"Releases of {stage}", f"{len(at):,}, from {at[0]} to {at[-1]}") for stage, at in times.items()),
    ]
    if failed:
        rows.append(("Rounds spent with no release", failed))
    rows.append(("Digest", digest))
    return {"dataset": approval.dataset, "label": study_label(approval.study, digest), "facts": rows}


def _shared(account: Account, parties: str) -> tuple[str, str]:
    if account.releases:
        return "Shared with", parties
    if account.closed == "restored":
        return "Released", "nothing before the backup. What followed it is not in this ledger."
    return "Released", "nothing" if account.closed else "nothing so far"
