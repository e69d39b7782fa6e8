"""`node ledger`: the ledger in words and as JSON."""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing

from dopafed_client.boundary.caps import Caps
from dopafed_client.boundary.chain import Link
from dopafed_client.boundary.entries import Entry, Failure, IdsAccepted, OtherNumbering, Release
from dopafed_client.boundary.ledger import Account, Ledger
from dopafed_client.consent.allowance import allowance, further_studies
from dopafed_client.home.folder import NodeHome
from dopafed_common.data.identity import KINDS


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


def overruling_in_words(entry: IdsAccepted | OtherNumbering) -> str:
    if isinstance(entry, OtherNumbering):
        return f"Recorded that {entry.dataset} and {entry.other} number their patients differently: {entry.reason}"
    doubts = ", ".join(f"{KINDS[kind]}: {count:,}" for kind, count in entry.doubts.items())
    return f"Overruled the identity check of {entry.dataset} ({doubts}): {entry.reason}"


def notices(ledger: Ledger, entries: Iterable[tuple[Link, Entry]], name: str) -> list[str]:
    """With whom a dataset shares its cap, and what its operator has overruled."""
    lines = [
        overruling_in_words(entry)
        for _, entry in entries
        if (isinstance(entry, IdsAccepted) and name == entry.dataset)
        or (isinstance(entry, OtherNumbering) and name in (entry.dataset, entry.other))
    ]
    if others := ledger.caps().group(name)[1:]:
        lines.append(f"Shares patients with {', '.join(others)}. A study on any of them counts against all their caps.")
    return lines


def spending(home: NodeHome) -> str:
    with closing(home.ledger()) as ledger:
        entries = ledger.entries()
        times = release_times(entries)
        lines = []
        for dataset in ledger.datasets().values():
            epsilon, delta = map(float, ledger.remaining(dataset.name))
            lines += [
                f"Dataset {dataset.name}, by {dataset.unit}, colluders = {dataset.colluders}",
                f"  Left: ε = {epsilon:g} of {dataset.epsilon_cap:g}, δ = {delta:g} of {dataset.delta_cap:g}",
                *(f"  {words}" for words in allowance(ledger.caps(), dataset.name)),
                *(f"  {notice}" for notice in notices(ledger, entries, dataset.name)),
            ]
            if ledger.is_blocked(dataset.name):
                lines.append("  Blocked since a restore, until its spending is entered with --spent.")
            for digest, account in ledger.accounts().items():
                if account.approval.dataset == dataset.name:
                    cost = account.approval.epsilon if account.is_charged else 0
                    lines.append(f"  Study {account.approval.study} ({digest[:12]}): ε = {cost:g}, {state_of(account)}")
                    lines += [
                        f"    {stage}: {len(at)}, from {at[0]} to {at[-1]}" for stage, at in times[digest].items()
                    ]
                    if account.failures:
                        lines.append(f"    Spent with no release: {failed_rounds(entries, digest)}")
        length, head = ledger.head()
    return "\n".join([*lines, f"The chain of {length} entries is intact. Its last hash is {head}"])


def verification(home: NodeHome) -> str:
    """Check the chain, and the files that its approvals name by hash."""
    with closing(home.ledger()) as ledger:
        for digest, account in ledger.accounts().items():
            home.proposal(digest)
            home.file_list(account.approval)
        length, head = ledger.head()
    return (
        f"The chain of {length} entries is intact, and so are the studies and file lists that it names.\n"
        f"Its last hash is {head}\n"
        "Keep that elsewhere: it is the only way to notice that entries were cut from the end."
    )


def as_json(home: NodeHome) -> str:
    with closing(home.ledger()) as ledger:
        entries = [
            {"number": link.number, "time": link.time, "hash": link.hash, "body": link.body} | entry.model_dump()
            for link, entry in ledger.entries()
        ]
        datasets = [
            dataset.model_dump(exclude={"kind"})
            | dict(zip(("epsilon_left", "delta_left"), map(float, ledger.remaining(name)), strict=True))
            | {"blocked": ledger.is_blocked(name), "shares_cap_with": ledger.caps().group(name)[1:]}
            | _charging(ledger.caps(), name)
            for name, dataset in ledger.datasets().items()
        ]
        studies = [
            account.approval.model_dump(include={"study", "digest", "dataset", "epsilon"})
            | {"charged": account.is_charged, "releases": account.releases, "state": account.state}
            | {"failures": account.failures}
            for account in ledger.accounts().values()
        ]
    return json.dumps({"format": 1, "datasets": datasets, "studies": studies, "entries": entries}, indent=2)


def _charging(caps: Caps, name: str) -> dict[str, object]:
    balance, further = caps.balance(caps.datasets[name]), further_studies(caps, name)
    return {
        "rule": balance.rule if balance.used else None,
        "share_spent": float(balance.used),
        "further_studies": further and further[0],
    } | dict(zip(("epsilon_charged", "delta_charged"), map(float, caps.own_spending(name)), strict=True))


def state_of(account: Account) -> str:
    planned = sum(stage.rounds for stage in account.approval.stages)
    failed = f", {account.failures} round{'s' * (account.failures > 1)} failed and spent" if account.failures else ""
    return f"{account.state}, {account.releases} of {planned} releases sent{failed}"
