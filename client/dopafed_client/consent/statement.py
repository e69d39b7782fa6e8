"""`node ledger`: the ledger in words."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing

from dopafed_client.boundary.chain import Link
from dopafed_client.boundary.entries import (
    Approval,
    Closing,
    Decline,
    Entry,
    Failure,
    IdsAccepted,
    OtherNumbering,
    Release,
)
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.standing import Account, Standing
from dopafed_client.catalogue.patients import read_index, require_participants
from dopafed_client.catalogue.stored import has_catalogue, read_catalogue
from dopafed_client.consent.allowance import Allowance
from dopafed_client.consent.decisions import Told, decisions, overruling_in_words, study_label
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.register import read_register


def release_times(entries: Iterable[tuple[Link, Entry]]) -> dict[str, dict[str, list[str]]]:
    """By study and stage."""
    times: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for link, entry in entries:
        if isinstance(entry, Release):
            times[entry.digest][entry.stage].append(link.time)
    return times


def failed_rounds(entries: Iterable[tuple[Link, Entry]], digest: str) -> str:
    failures = [entry for _, entry in entries if isinstance(entry, Failure) and entry.digest == digest]
    return ", ".join(f"{failure.stage} {failure.round}" for failure in failures)


def notices(ledger: Standing, entries: Iterable[tuple[Link, Entry]], name: str) -> list[str]:
    """Whether a dataset is over its cap, what its operator has overruled, and which other caps its patients have."""
    allowance = Allowance(ledger.caps(), name)
    lines = list(filter(None, [allowance.over_the_cap()]))
    lines += [
        overruling_in_words(entry)
        for _, entry in entries
        if (isinstance(entry, IdsAccepted) and name == entry.dataset)
        or (isinstance(entry, OtherNumbering) and name in (entry.dataset, entry.other))
    ]
    shared: Counter[str] = Counter()
    for group in allowance.groups:
        shared.update(dict.fromkeys(set(group.datasets) - {name}, group.patients))
    lines += [
        f"It shares {allowance.counted(count)} with {other}. Each has one budget, under the tighter cap."
        for other, count in sorted(shared.items())
    ]
    return lines


def spending(home: NodeHome) -> str:
    with closing(home.ledger()) as ledger:
        entries = ledger.entries()
        times = release_times(entries)
        lines = []
        for dataset in ledger.datasets().values():
            allowance = Allowance(ledger.caps(), dataset.name)
            lines += [
                f"Dataset {dataset.name}, by {dataset.unit}, colluders = {dataset.colluders}",
                *(f"  {words}" for words in allowance.in_words()),
                *(f"  {notice}" for notice in notices(ledger, entries, dataset.name)),
            ]
            if ledger.is_blocked(dataset.name):
                lines.append("  Blocked since a restore, until its spending is entered with --spent.")
            for digest, account in ledger.accounts().items():
                if account.approval.dataset == dataset.name:
                    lines.append(f"  Study {study_label(account.approval.study, digest)}: {state_of(account)}")
                    lines.append(f"    Charged: {charge_of(ledger, account)}")
                    lines += [
                        f"    {stage}: {len(at)}, from {at[0]} to {at[-1]}" for stage, at in times[digest].items()
                    ]
                    if account.failures:
                        lines.append(f"    Spent with no release: {failed_rounds(entries, digest)}")
        length, head = ledger.head()
    told = decisions(entries)
    if told:
        lines.append("Decisions")
    for one in told:
        lines.append(
            f"  {one.time}  {one.what}" + f" By {one.who}." * bool(one.who) + f" Note: {one.note}" * bool(one.note)
        )
    return "\n".join([*lines, f"The chain of {length} entries is intact. Its last hash is {head}"])


def verification(home: NodeHome) -> str:
    """Check the chain, and the files that its approvals name by hash."""
    with home.approving, closing(home.ledger()) as ledger:
        for digest, account in ledger.accounts().items():
            home.proposal(digest)
            if account.has_file_list:
                home.file_list(account.approval)
        for name in ledger.datasets():
            read_index(home, ledger, name)
            require_participants(home, ledger, name)
            if has_catalogue(home, ledger, name):  # A backup has none.
                read_catalogue(home, ledger, name)
        exclusions = ledger.exclusions()
        if exclusions:
            read_register(home, exclusions)
        length, head = ledger.head()
    return (
        f"The chain of {length} entries is intact, and so are the files that it names.\n"
        f"Its last hash is {head}\n"
        "Keep that elsewhere: it is the only way to notice that entries were cut from the end."
    )


def charge_of(ledger: Standing, account: Account) -> str:
    if not account.is_charged:
        return "nothing, since nothing was released"
    return Allowance(ledger.caps(), account.approval.dataset).charged(account.approval, account.number)


def decisions_on(ledger: Ledger, digest: str) -> list[Told]:
    """Return every approval of a study, every refusal and every end, oldest first."""
    return decisions(
        (link, entry)
        for link, entry in ledger.entries()
        if isinstance(entry, Approval | Decline | Closing) and entry.digest == digest
    )


def study_state(ledger: Standing, digest: str) -> str:
    """Say where a proposed study stands at this hospital."""
    if digest in ledger.declined():
        return "declined"
    account = ledger.accounts().get(digest)
    if account is None:
        return "waiting for approval"
    if not account.is_charged:
        return f"{account.state} before its first round"
    return state_of(account)


def state_of(account: Account) -> str:
    planned = sum(stage.rounds for stage in account.approval.stages)
    failed = f", {account.failures} round{'s' * (account.failures > 1)} failed and spent" if account.failures else ""
    return f"{account.state}, {account.releases} of {planned} releases sent{failed}"
