"""`node ledger --json`: the whole ledger, signed, for someone who has no access to the node."""

import json
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import Any

from dopafed_client.boundary.caps import Caps
from dopafed_client.boundary.chain import START, Link
from dopafed_client.boundary.entries import Approval, Entry
from dopafed_client.boundary.standing import Standing
from dopafed_client.consent.allowance import Allowance
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.key_files import Sealer
from dopafed_client.home.register import FOLDER as REGISTERS
from dopafed_common.errors import UserError
from dopafed_common.formats.ledger import EXPORT_FORMAT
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
        {"format": EXPORT_FORMAT, **totals(standing), "entries": [shown(link, entry) for link, entry in entries]}
        | {
            "study_files": study_files,
            **_sealed_register(home, standing),
            "seal": Seal.sign(home.membership.hospital, home.identity, head, now).model_dump(),
        },
        indent=2,
    )


def register_sealer(home: NodeHome) -> Sealer:
    return Sealer(home.patient_key(), "register")


def _sealed_register(home: NodeHome, standing: Standing) -> dict[str, str]:
    """The excluded patients, which only this node or a restored copy of it can read."""
    with suppress(UserError):  # `node status` reports a damaged register.
        for last in standing.exclusions()[-1:]:
            return {"sealed_register": register_sealer(home).seal(home.stored(REGISTERS, last.register_hash))}
    return {}


def shown(link: Link, entry: Entry) -> dict[str, Any]:
    """Return an entry's place in the chain and its fields, which are as they were stored."""
    fields = entry.model_dump(mode="json") | json.loads(link.body)
    return {"number": link.number, "time": link.time, "hash": link.hash, "body": link.body} | fields


def totals(standing: Standing) -> dict[str, list[dict[str, Any]]]:
    datasets = [
        dataset.model_dump(mode="json", exclude={"kind", "decided"})
        | {"blocked": standing.is_blocked(name)}
        | _budgets(standing.caps(), name)
        for name, dataset in standing.datasets().items()
    ]
    studies = [
        account.approval.model_dump(include={"study", "digest", "dataset", "version", "epsilon"})
        | {"charged": account.is_charged, "releases": account.releases, "state": account.state}
        | {"failures": account.failures}
        for account in standing.accounts().values()
    ]
    return {"datasets": datasets, "studies": studies}


def _budgets(caps: Caps, name: str) -> dict[str, object]:
    allowance = Allowance(caps, name)
    latest, (epsilon, delta) = allowance.latest_study, caps.own_spending(name)
    left = [balance.left for group in allowance.groups for balance in caps.balances(group)]
    return {
        "version": caps.version_of(name),
        "patients": allowance.patients,
        "patients_with_budget": allowance.with_budget(),
        "rule": caps.empty(name).rule if allowance.share_spent() else None,
        "share_spent": float(allowance.share_spent()),
        "further_studies": allowance.room_for(caps.price_of(latest)) if latest else None,
        "epsilon_left": float(min(one[0] for one in left)),
        "delta_left": float(min(one[1] for one in left)),
        "epsilon_charged": float(epsilon),
        "delta_charged": float(delta),
    }
