"""Bringing a home up to date before its patients' budgets are worked out."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

from dopafed_client.boundary.entries import CapRule, Upgrade
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import image_pseudonym, pseudonym
from dopafed_client.catalogue.patients import Participants, PatientIndex, keep, key_check
from dopafed_client.home.folder import FILE_LISTS, NodeFolder
from dopafed_common.formats.ledger import CENSUS_FOLDER, census_name, upgraded_patients
from dopafed_common.storage import RESTORE


def upgrade_home(home: NodeFolder, ledger: Ledger) -> None:
    """Give each cap its rule and each dataset its index, if they have none. The caller holds the lock `approving`."""
    for name in list(ledger.datasets()):
        upgrade_dataset(home, ledger, name)


def upgrade_dataset(home: NodeFolder, ledger: Ledger, name: str) -> None:
    """Record one dataset's rule and its index of patients, if it has none. The caller holds the lock `approving`."""
    rule = ledger.caps().first_rule(name)
    if rule:
        ledger.record(CapRule(dataset=name, rule=rule))
    census_path = home.folder / CENSUS_FOLDER / census_name(name)
    accounts = [one for one in ledger.accounts().values() if one.approval.dataset == name and one.needs_upgrade]
    if name in ledger.indexes() or not (accounts or census_path.exists()):
        return
    census: dict[str, Any] = {}
    with suppress(OSError, ValueError):  # The lists of files have everybody who has spent anything.
        census = dict(json.loads(census_path.read_bytes()))
    fix = f"{RESTORE} Or count that study for everybody in {name}, with: dopafed node update {name} --anew"
    file_lists = {
        account.approval.digest: json.loads(home.stored(FILE_LISTS, account.approval.files, fix))["files"]
        for account in accounts
    }
    key, unit = home.patient_key(), ledger.datasets()[name].unit
    index, uses = upgraded_patients(census, file_lists, unit, partial(pseudonym, key), partial(image_pseudonym, key))
    check = key_check(key)
    ledger.record(
        Upgrade(
            dataset=name,
            index=keep(home, PatientIndex.model_validate({"key_check": check} | index, strict=False)),
            participants={digest: keep(home, Participants(key_check=check, uses=own)) for digest, own in uses.items()},
        )
    )
