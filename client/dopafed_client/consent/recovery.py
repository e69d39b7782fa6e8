"""After a restore: taking back the spending and the exclusions from a filed export of the ledger."""

import hashlib
from pathlib import Path

from dopafed_client.boundary.entries import CapRule, Recovered, Restored, Spent
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.standing import Standing
from dopafed_client.consent.exclusion import exclude_again
from dopafed_client.consent.export import register_sealer
from dopafed_client.consent.verifying import Export, read_export, verified
from dopafed_client.home.folder import PATIENT_KEY, NodeHome
from dopafed_client.home.purge import locked
from dopafed_client.home.register import Register
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import public_identity


def take_back(home: NodeHome, path: Path) -> list[str]:
    """Return what was done, in words. Only the operator knows whether the export is the last word."""
    export = read_export(path)
    filed, _ = verified(export, path, public_identity(home.identity))
    assert export.seal is not None
    with locked(home) as ledger:
        _require_later(ledger, export, path)
        lines = [_exclusions(home, ledger, export, filed)]
        for name in filed.datasets():
            if name not in ledger.datasets():
                lines.append(f"This node has forgotten the dataset {name}. Add it again, then repeat this command.")
            elif ledger.is_blocked(name):
                lines.append(_spending(ledger, filed, name))
    return [
        *lines,
        f"The export was made at {export.seal.time}. Enter any later spending with --spent, and repeat any later "
        "exclusion. Then run: dopafed node ledger --exclusions-confirmed",
    ]


def _require_later(ledger: Ledger, export: Export, path: Path) -> None:
    """The export must have all that the ledger had when it was last restored."""
    entries = ledger.entries()
    restores = [place for place, (_, entry) in enumerate(entries) if isinstance(entry, Restored)]
    if not restores:
        raise UserError("This node has not been restored, so it has nothing to take back.")
    kept = [link.hash for link, entry in entries[: restores[-1]] if not isinstance(entry, Restored)]
    if kept and kept[-1] not in {entry["hash"] for entry in export.entries}:
        raise UserError(f"{path} is older than the copy that was restored. Give a later export, or use --spent.")


def _exclusions(home: NodeHome, ledger: Ledger, export: Export, filed: Standing) -> str:
    if not filed.exclusions():
        return "The export has no exclusions."
    if export.sealed_register is None:
        return "The export has exclusions, and does not say whose. Repeat them from your own records."
    content = register_sealer(home).open(export.sealed_register)
    if content is None or hashlib.sha256(content).hexdigest() != filed.exclusions()[-1].register_hash:
        raise UserError(f"The export's exclusions are damaged, or were made under another {PATIENT_KEY}.")
    count = exclude_again(home, ledger, Register.checked(content, "The export's exclusions"))
    return f"Excluded {count:,} patient{'s' * (count != 1)} again."


def _spending(ledger: Ledger, filed: Standing, name: str) -> str:
    caps, theirs = ledger.caps(), filed.caps()
    known = caps.study_charges(name)
    studies = [study for digest, study in theirs.study_charges(name).items() if digest not in known]
    begun = [digest for digest, account in filed.accounts().items() if digest in known and account.has_begun]
    if theirs.empty(name).rule != caps.empty(name).rule and any(theirs.own_spending(name)):
        ledger.record(CapRule(dataset=name, rule="both"))
    ledger.record(Recovered(dataset=name, studies=studies, begun=begun))
    epsilon, delta = map(max, theirs.own_spending(name), ledger.caps().own_spending(name))
    ledger.record(Spent(dataset=name, epsilon=float(epsilon), delta=float(delta)))
    return f"{name}: took back {len(studies):,} forgotten stud{'y' if len(studies) == 1 else 'ies'}."
