"""`node ledger --json`: the whole ledger, signed, for someone who has no access to the node."""

import json
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import Any

from dopafed_client.boundary.caps import Caps
from dopafed_client.boundary.chain import START, Link
from dopafed_client.boundary.entries import Approval, Entry
from dopafed_client.boundary.standing import Standing
from dopafed_client.consent.allowance import further_studies
from dopafed_client.home.folder import NodeHome
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import Seal


def as_json(home: NodeHome) -> str:
    with closing(home.ledger()) as ledger:
        entries = ledger.entries()
    standing, study_files = Standing(), {}  # A running node may add entries meanwhile.
    for _, entry in entries:
        standing.take(entry)
        if isinstance(entry, Approval):
            with suppress(UserError):  # The auditor is told which are missing.
                study_files[entry.digest] = home.proposal(entry.digest).document.decode()
    now, head = datetime.now(UTC).isoformat(timespec="seconds"), entries[-1][0].hash if entries else START
    return json.dumps(
        {"format": 1, **totals(standing), "entries": [shown(link, entry) for link, entry in entries]}
        | {
            "study_files": study_files,
            "seal": Seal.sign(home.membership.hospital, home.identity, head, now).model_dump(),
        },
        indent=2,
    )


def shown(link: Link, entry: Entry) -> dict[str, Any]:
    return {"number": link.number, "time": link.time, "hash": link.hash, "body": link.body} | entry.model_dump(
        mode="json"
    )


def totals(standing: Standing) -> dict[str, list[dict[str, Any]]]:
    datasets = [
        dataset.model_dump(mode="json", exclude={"kind", "decided"})
        | dict(zip(("epsilon_left", "delta_left"), map(float, standing.remaining(name)), strict=True))
        | {"blocked": standing.is_blocked(name), "shares_cap_with": standing.caps().group(name)[1:]}
        | _charging(standing.caps(), name)
        for name, dataset in standing.datasets().items()
    ]
    studies = [
        account.approval.model_dump(include={"study", "digest", "dataset", "epsilon"})
        | {"charged": account.is_charged, "releases": account.releases, "state": account.state}
        | {"failures": account.failures}
        for account in standing.accounts().values()
    ]
    return {"datasets": datasets, "studies": studies}


def _charging(caps: Caps, name: str) -> dict[str, object]:
    balance, further = caps.balance(caps.datasets[name]), further_studies(caps, name)
    return {
        "rule": balance.rule if balance.used else None,
        "share_spent": float(balance.used),
        "further_studies": further and further[0],
    } | dict(zip(("epsilon_charged", "delta_charged"), map(float, caps.own_spending(name)), strict=True))
