"""`node ledger --html`: a page for the data-protection officer to file."""

from contextlib import closing
from datetime import UTC, datetime

from dopafed_client.boundary.entries import (
    Approval,
    CapRule,
    Closing,
    Dataset,
    Entry,
    IdsAccepted,
    OtherNumbering,
    Overlap,
    Policy,
    Restored,
    Spent,
)
from dopafed_client.boundary.ledger import Account
from dopafed_client.consent.allowance import RULES_IN_WORDS, allowance
from dopafed_client.consent.statement import failed_rounds, notices, overruling_in_words, release_times, state_of
from dopafed_client.home.folder import NodeHome
from dopafed_common.identity.keys import public_identity
from dopafed_common.results.pages.rendering import render
from dopafed_common.study.describe import facts
from dopafed_common.study.terms import Terms


def ledger_page(home: NodeHome) -> str:
    with closing(home.ledger()) as ledger:
        entries, accounts = ledger.entries(), ledger.accounts()
        times = release_times(entries)
        datasets = [
            (dataset, *map(float, ledger.remaining(name)), ledger.is_blocked(name), notices(ledger, entries, name))
            for name, dataset in ledger.datasets().items()
        ]
        allowances = {name: allowance(ledger.caps(), name) for name in ledger.datasets()}
        length, head = ledger.head()
    studies = [
        {
            "approval": account.approval,
            "facts": _facts(account, home.proposal(digest).terms, times[digest], failed_rounds(entries, digest)),
        }
        for digest, account in accounts.items()
    ]
    names = {digest: account.approval.study for digest, account in accounts.items()}
    return render(
        "dopafed_client.consent",
        "ledger.html",
        hospital=home.membership.hospital,
        fingerprint=public_identity(home.identity),
        now=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        datasets=datasets,
        allowances=allowances,
        studies=studies,
        decisions=[(link.time, words) for link, entry in entries if (words := _decision(entry, names))],
        length=length,
        head=head,
    )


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
        ("Shared with", f"the server, and {', '.join(terms.hospitals)}"),
        *((f"Releases of {stage}", f"{len(at):,}, from {at[0]} to {at[-1]}") for stage, at in times.items()),
        *[("Rounds spent with no release", failed)] * bool(failed),
        ("Digest", approval.digest),
    ]


def _decision(entry: Entry, studies: dict[str, str]) -> str | None:
    match entry:
        case Dataset():
            return f"Added {entry.name}, capped at ε = {entry.epsilon_cap:g} and δ = {entry.delta_cap:g}."
        case CapRule():
            return f"Charged the cap of {entry.dataset} from now on by {RULES_IN_WORDS[entry.rule]}."
        case Approval():
            return f"Approved {entry.study} on {entry.dataset}."
        case Closing():
            return f"Closed {studies.get(entry.digest)} as {entry.reason}."
        case Policy():
            ids = "required" if entry.patient_ids else "optional"
            least = f"{entry.min_hospitals} hospitals and {entry.min_colluders} colluders"
            return f"Set the policy to at least {least}, with patient ids {ids}."
        case Restored():
            return "Marked the node as restored from a backup, which closed all open studies."
        case Spent():
            return f"Entered that {entry.dataset} has spent ε = {entry.epsilon:g} and δ = {entry.delta:g}."
        case IdsAccepted() | OtherNumbering():
            return overruling_in_words(entry)
        case Overlap():
            return f"Found patient ids that {entry.dataset} and {entry.other} have in common."
    return None
