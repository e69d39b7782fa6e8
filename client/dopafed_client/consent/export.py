"""`node ledger --json` and `node verify`: the whole ledger, signed, and its check away from the node.

An export has every entry's stored text, the approved studies' files, totals for the reader's convenience, and the
hospital's signature on the last hash. The check trusts nothing but the entries' own text. It recomputes the chain,
replays each entry under the rules that the node itself uses, accounts each charge again, and compares the totals.
"""

import json
import math
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from dopafed_client.boundary.caps import Caps, Measure
from dopafed_client.boundary.chain import START, Link, next_hash
from dopafed_client.boundary.entries import (
    Approval,
    Budgets,
    Conversion,
    Entry,
    Exclusion,
    Failure,
    Lost,
    OtherNumbering,
    Release,
    Version,
    read_entry,
)
from dopafed_client.boundary.standing import Standing
from dopafed_client.consent.allowance import Allowance
from dopafed_client.consent.charges import charge
from dopafed_client.consent.statement import state_of, study_label
from dopafed_client.home.folder import REGISTERS, NodeHome
from dopafed_client.home.key_files import Sealer
from dopafed_common.data.text import read_text
from dopafed_common.errors import UserError
from dopafed_common.formats.ledger import EXPORT_FORMAT, upgraded_export
from dopafed_common.identity.keys import Seal
from dopafed_common.schema import Document, Hex32
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import Refused

_MAX_EXPORT_BYTES = 2**29
# Two versions of the accountant can differ in the last place of a charge.
_ROUNDING = 0.0011


def as_json(home: NodeHome) -> str:
    """Return the whole ledger as signed JSON."""
    with home.ledger() as ledger:
        entries = ledger.entries()
    # The totals come from these very entries, since a running node may add others meanwhile.
    standing, study_files = Standing(), {}
    for _, entry in entries:
        standing.take(entry)
        if isinstance(entry, Approval):
            with suppress(UserError):  # The auditor is told which are missing.
                study_files[entry.digest] = home.proposal(entry.digest).document.decode()
    now = datetime.now(UTC).isoformat(timespec="seconds")
    head = entries[-1][0].hash if entries else START
    export = {
        "format": EXPORT_FORMAT,
        **totals(standing),
        "entries": [shown(link, entry) for link, entry in entries],
        "study_files": study_files,
    }
    if standing.exclusions():
        with suppress(UserError):  # `node status` reports a damaged register.
            register = home.stored(REGISTERS, standing.exclusions()[-1].register_hash)
            export["sealed_register"] = register_sealer(home).seal(register)
    export["seal"] = Seal.sign(home.membership.hospital, home.identity, head, now).model_dump()
    return json.dumps(export, indent=2)


def register_sealer(home: NodeHome) -> Sealer:
    """Return the cipher for the excluded patients in an export, which only this node or a restored copy can read."""
    return Sealer(home.patient_key(), "register")


def shown(link: Link, entry: Entry) -> dict[str, Any]:
    """Return an entry's place in the chain and its fields, which are as they were stored."""
    fields = entry.model_dump(mode="json") | json.loads(link.body)
    return {"number": link.number, "time": link.time, "hash": link.hash, "body": link.body} | fields


def totals(standing: Standing) -> dict[str, list[dict[str, Any]]]:
    """Return the `datasets` and the `studies` of an export."""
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


class Export(Document):
    """An exported ledger, before any of it is believed."""

    format: Literal[1, 2]
    datasets: list[dict[str, Any]]
    studies: list[dict[str, Any]]
    entries: list[dict[str, Any]]
    study_files: dict[Hex32, str] = Field(default={})
    sealed_register: str | None = None
    seal: Seal | None = None


class _Wrong(Exception):
    """Why an export does not verify."""


def read_export(path: Path) -> Export:
    """Read an exported ledger, without verifying it."""
    if not path.is_file():
        raise UserError(f"There is no file at {path}. The node makes one with `dopafed node ledger --json`.")
    return Export.checked(read_text(path, _MAX_EXPORT_BYTES), f"The exported ledger {path}")


def verify(
    path: Path, fingerprint: str | None = None, earlier_hash: str | None = None, *, unsigned: bool = False
) -> str:
    """Verify an exported ledger, and return what was found in words. Raise UserError at the first thing that is wrong.

    `fingerprint` is the hospital's, and `earlier_hash` is the last hash of an earlier export. `unsigned` accepts the
    export of an earlier dopafed, which has no signature.
    """
    return verified(read_export(path), path, fingerprint, earlier_hash, unsigned=unsigned)[1]


def verified(
    export: Export, path: Path, fingerprint: str | None, earlier_hash: str | None = None, *, unsigned: bool = False
) -> tuple[Standing, str]:
    """Do as `verify` does for an export that has been read, and also return what its entries add up to."""
    try:
        entries = _chain(export)
        hashes = [START, *(link.hash for link, _ in entries)]
        lines = [_signer(export, hashes[-1], fingerprint and fingerprint.strip().lower(), unsigned)]
        if earlier_hash is not None:
            earlier_hash = earlier_hash.strip().lower()
            if earlier_hash not in hashes:
                raise _Wrong("No entry has the earlier hash. The ledger was cut, rewritten or restored since.")
            lines.append(f"It goes on from the earlier hash, which is that of entry {hashes.index(earlier_hash):,}.")
        standing, unaccounted = _replayed(export, entries)
        given = upgraded_export(dict(export))
        if not _agrees({key: given[key] for key in ("datasets", "studies")}, totals(standing)):
            raise _Wrong("Its totals under `datasets` or `studies` are not what its entries add up to.")
    except _Wrong as wrong:
        raise UserError(f"{path} does NOT verify. {wrong}") from None
    lines += [
        f"The chain of {len(entries):,} entries is intact. Its last hash is {hashes[-1]}",
        "Every approval kept to the policy and to the caps of the patients whom it counts, and every release was an "
        "unanswered round of an open study that obeyed the exclusions.",
    ]
    if unaccounted:
        studies = ", ".join(unaccounted)
        lines.append(f"These studies' own files are missing, so their charges were not accounted again: {studies}.")
    else:
        lines.append("Every study's charge has been accounted again from its own file.")
    for name in standing.datasets():
        allowance = Allowance(standing.caps(), name)
        words = [*filter(None, [allowance.over_the_cap()]), *allowance.in_words()]
        lines.append(f"Dataset {name}: {' '.join(words)}")
        lines += [
            f"  Study {study_label(account.approval.study, digest)}: {state_of(account)}"
            for digest, account in standing.accounts().items()
            if account.approval.dataset == name
        ]
    if given["datasets"] != export.datasets:
        lines.append("It is from an earlier dopafed. What it says is left of shared or restored caps was not checked.")
    if earlier_hash is None:
        lines.append(
            "Only a hash that you kept from before can show that no history was rewritten. Give it with --after."
        )
    return standing, "\n".join(lines)


def _chain(export: Export) -> list[tuple[Link, Entry]]:
    entries, head = [], START
    for number, given in enumerate(export.entries, 1):
        time, body = str(given.get("time")), str(given.get("body"))
        try:
            head = next_hash(head, time, body)
            link, entry = Link(number, time, body, head), read_entry(body)
        except ValueError:
            raise _Wrong(f"Entry {number} has been altered, or is of a kind that needs a newer dopafed.") from None
        if given.get("hash") != head or not _agrees(given, shown(link, entry)):
            raise _Wrong(f"Entry {number} has been altered, or one before it was removed.")
        entries.append((link, entry))
    return entries


def _signer(export: Export, head: str, fingerprint: str | None, unsigned: bool) -> str:
    seal = export.seal
    if seal is None:
        if fingerprint is not None or not unsigned:
            raise _Wrong(
                "It has no signature. For the export of an earlier dopafed, give --unsigned and no fingerprint."
            )
        return "It is NOT signed, so anyone could have made it, or cut it short."
    if not seal.is_genuine():
        raise _Wrong("Its signature is false.")
    if seal.head != head:
        raise _Wrong("It does not end with the entry that was signed. Entries were cut off, or added.")
    if fingerprint not in (None, seal.fingerprint):
        raise _Wrong(f"It is signed with another key than the one given, {seal.fingerprint}.")
    studies = [_study(document).terms.hospitals for document in export.study_files.values()]
    # A further server may know the hospital by another name.
    listed = {
        key for keys in studies for name, key in keys.items() if name == seal.hospital or seal.hospital not in keys
    }
    if listed and fingerprint is None and seal.fingerprint not in listed:
        raise _Wrong(
            "Its studies list another key for the hospital than the one that signed it. "
            "If that key was replaced, give the new one with --fingerprint."
        )
    whose = "That is the one given." if fingerprint else "Compare that with the hospital's own, or give --fingerprint."
    return f"It was signed as {seal.hospital} at {seal.time}, with the fingerprint {seal.fingerprint}. {whose}"


def _replayed(export: Export, entries: list[tuple[Link, Entry]]) -> tuple[Standing, list[str]]:
    """Replay the entries under the ledger's rules. Return the standing, and the studies whose charge is unchecked."""
    standing, unaccounted = Standing(), []
    due: dict[str, int] = {}  # For each study, how many exclusions were made before its next round could begin.
    is_recount = False  # Whether an entry has changed who counts as whom since the patients were last counted.
    for link, entry in entries:
        try:
            standing.check(entry)
            if isinstance(entry, Approval | Conversion) and entry.digest in export.study_files:
                _check_charge(entry, _study(export.study_files[entry.digest]), standing)
            elif isinstance(entry, Approval):
                if export.seal:
                    raise UserError("its study's file is missing, so its charge cannot be checked.")
                unaccounted.append(study_label(entry.study, entry.digest))
            elif isinstance(entry, Release):
                _check_release(entry, standing, due.get(entry.digest, 0))
            if isinstance(entry, Version | Approval | Exclusion) and entry.budgets:
                _check_budgets(entry, standing, is_recount or isinstance(entry, Version))
                is_recount = False
            elif isinstance(entry, Approval) and entry.version:
                raise UserError("it does not say whom it is charged to.")
            if isinstance(entry, Approval | Release | Failure):
                due[entry.digest] = len(standing.exclusions())
            is_recount |= isinstance(entry, Lost | OtherNumbering)
            standing.take(entry)
        except (UserError, Refused, KeyError) as error:
            raise _Wrong(f"Entry {link.number} breaks the ledger's rules: {error}") from None
    return standing, unaccounted


def _study(document: str) -> Study:
    return Study.read(document.encode(errors="replace"), "A study's file in the export")


def _check_charge(entry: Approval | Conversion, study: Study, standing: Standing) -> None:
    terms, caps = study.terms, standing.caps()
    if study.digest != entry.digest:
        raise UserError("its study's file has been altered.")
    if isinstance(entry, Conversion):
        measure = Measure.of(entry)
    elif (entry.privacy, entry.stages, entry.about) == (terms.privacy, terms.stages, terms.about):
        measure = caps.empty(entry.dataset).measure
    else:
        raise UserError("it does not say what its study's file says.")
    # Charges from before the first catalogue are older than cards, and took every listed hospital for real.
    cost = charge(terms, measure, all_real=not caps.versions)
    if cost is None or cost.epsilon > entry.epsilon + _ROUNDING:
        due = f"ε = {float(cost.epsilon):g}" if cost else "no bound in that unit"
        raise UserError(f"it charges ε = {entry.epsilon:g}, and the study has {due}.")


def _check_budgets(entry: Version | Approval | Exclusion, standing: Standing, is_recount: bool) -> None:
    """Check that an entry's counts of patients add up, so that nobody's spending has vanished."""
    caps = standing.caps()
    charged = caps.charged()
    for name, groups in entry.budgets.items():
        if any(name not in group.caps for group in groups):
            raise UserError(f"it counts patients of {name!r} without its cap.")
    versions = caps.versions | ({entry.dataset: entry} if isinstance(entry, Version) else {})
    if entry.budgets.keys() != versions.keys():
        raise UserError("it does not count the patients of every dataset.")
    for number, approval in charged.items():
        if approval.version and number not in caps.lost:
            name = approval.dataset
            paid = sum(group.patients for group in approval.budgets[name] if number in group.studies)
            fresh = sum(group.patients for group in entry.budgets[name] if number not in group.studies)
            if paid + fresh > versions[name].indexed:
                raise UserError(f"it has more patients who were not in {approval.study} than the dataset ever had.")
    if is_recount:
        return

    def by_history(budgets: Budgets) -> Counter[object]:
        counts: Counter[object] = Counter()
        for name, groups in budgets.items():
            for group in groups:
                studies = tuple(sorted(charged.keys() & set(group.studies) - caps.lost))
                counts[name, tuple(group.caps), studies] += group.patients
        return counts

    if by_history(entry.budgets) - by_history(caps.budgets):
        raise UserError("its patients' earlier spending is not what the entry before it says.")


def _check_release(entry: Release, standing: Standing, due: int) -> None:
    if not due <= entry.exclusions <= len(standing.exclusions()):
        raise UserError("its round did not obey the exclusions that had been made.")
    approval = standing.accounts()[entry.digest].approval
    if not approval.privacy.min_hospitals <= entry.hospitals <= approval.hospitals:
        raise UserError(f"its round had {entry.hospitals} hospitals, which the study does not allow.")


def _agrees(given: object, due: object) -> bool:
    """Return whether every value that is given is the due one. An earlier dopafed gave fewer keys."""
    if isinstance(given, dict) and isinstance(due, dict):
        return all(key in due and _agrees(value, due[key]) for key, value in given.items())
    if isinstance(given, list) and isinstance(due, list):
        return len(given) == len(due) and all(map(_agrees, given, due))
    if isinstance(given, float) and isinstance(due, float):
        return math.isclose(given, due, rel_tol=1e-6, abs_tol=1e-15)
    return given == due
