"""`node ledger --html`: a page for the data-protection officer to file."""

from contextlib import closing
from datetime import UTC, datetime
from typing import Any

from dopafed_client.boundary.chain import Link
from dopafed_client.boundary.entries import Entry
from dopafed_client.boundary.standing import Account, Standing
from dopafed_client.consent.allowance import allowance, percent
from dopafed_client.consent.decisions import decisions, study_label
from dopafed_client.consent.statement import failed_rounds, notices, release_times, state_of
from dopafed_client.home.folder import NodeHome
from dopafed_common.identity.keys import public_identity
from dopafed_common.results.pages.rendering import render
from dopafed_common.study.describe import facts
from dopafed_common.study.terms import Terms


def ledger_page(home: NodeHome) -> str:
    with closing(home.ledger()) as ledger:
        entries, accounts = ledger.entries(), ledger.accounts()
        times, found = release_times(entries), budgets(ledger, entries)
        length, head = ledger.head()
    studies = [
        {
            "dataset": account.approval.dataset,
            "label": study_label(account.approval.study, digest),
            "facts": _facts(account, home.proposal(digest).terms, times[digest], failed_rounds(entries, digest)),
        }
        for digest, account in accounts.items()
    ]
    return render(
        "dopafed_client.consent",
        "ledger.html",
        hospital=home.membership.hospital,
        fingerprint=public_identity(home.identity),
        now=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        budgets=found,
        studies=studies,
        decisions=[("Time", "Decision", "By", "Note"), *decisions(entries)],
        length=length,
        head=head,
    )


def budgets(ledger: Standing, entries: list[tuple[Link, Entry]]) -> list[dict[str, Any]]:
    """For each dataset, its figures and what to say of them."""
    caps, found = ledger.caps(), []
    for name, dataset in caps.datasets.items():
        balance, (epsilon, delta) = caps.balance(dataset), map(float, caps.own_spending(name))
        left = [max(0.0, float(part)) for part in balance.left]
        warnings = notices(ledger, entries, name)
        if dataset.unit != "patient":
            warnings.append(f"This cap is by {dataset.unit}. A patient with several {dataset.unit}s is protected less.")
        if ledger.is_blocked(name):
            warnings.append(
                "Blocked since a restore from backup, until its spending is entered. "
                "More may have been spent than is shown."
            )
        figures = {
            "Spent of the cap": percent(balance.used),
            "Total charged": f"ε = {epsilon:g}, δ = {delta:g}",
            "ε left": f"{left[0]:g} of {dataset.epsilon_cap:g}",
            "δ left": f"{left[1]:g} of {dataset.delta_cap:g}",
            "Protected": f"each {dataset.unit}",
            "Colluders allowed for": dataset.colluders,
        }
        found.append({"dataset": dataset, "figures": figures, "words": allowance(caps, name), "notices": warnings})
    return found


def _facts(account: Account, terms: Terms, times: dict[str, list[str]], failed: str) -> list[tuple[str, str]]:
    approval, privacy = account.approval, account.approval.privacy
    charge = f"ε = {approval.epsilon:g} and δ = {privacy.delta:g}"
    claim = f"ε = {privacy.epsilon:g} by {privacy.unit}, against the server with {privacy.colluders} of the hospitals"
    trust = ", if the operator of its Flower SuperLink shipped dopafed's code" if terms.superlink else ""
    return [
        ("State", state_of(account)),
        ("Charged", charge if account.is_charged else "nothing, since nothing was released"),
        ("Its claim", claim + trust),
        *facts(terms).items(),
        _shared(account, f"the server, and {', '.join(terms.hospitals)}"),
        *((f"Releases of {stage}", f"{len(at):,}, from {at[0]} to {at[-1]}") for stage, at in times.items()),
        *[("Rounds spent with no release", failed)] * bool(failed),
        ("Digest", approval.digest),
    ]


def _shared(account: Account, parties: str) -> tuple[str, str]:
    if account.releases:
        return "Shared with", parties
    if account.closed == "restored":
        return "Released", "nothing before the backup. What followed it is not in this ledger."
    return "Released", "nothing" if account.closed else "nothing so far"
