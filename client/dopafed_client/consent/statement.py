"""`node ledger`: the ledger in words.

The command, the ledger's page, the review and the console all take their sentences about studies and decisions from
here, so they cannot disagree.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from dopafed_client.boundary.chain import Link
from dopafed_client.boundary.entries import (
    Approval,
    CapRule,
    Closing,
    Dataset,
    Decision,
    Decline,
    Distrust,
    Entry,
    Exclusion,
    ExclusionsConfirmed,
    Failure,
    IdsAccepted,
    Lost,
    Move,
    OtherNumbering,
    Policy,
    Recovered,
    Release,
    Restored,
    Retired,
    Spent,
    Trust,
    Version,
)
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.standing import Account, Standing
from dopafed_client.catalogue.patients import require_records
from dopafed_client.catalogue.stored import has_catalogue, read_catalogue
from dopafed_client.consent.allowance import RULES_IN_WORDS, Allowance
from dopafed_client.home.folder import NodeHome
from dopafed_common.data.identity import KINDS

HEADER = ("Time", "Decision", "By", "Note")
Told = tuple[str, str, str, str]
"""A decision as it is shown: a row under HEADER."""


def release_times(entries: Iterable[tuple[Link, Entry]], digest: str) -> dict[str, list[str]]:
    """Return the time of each of a study's releases, by stage."""
    times = defaultdict(list)
    for link, entry in entries:
        if isinstance(entry, Release) and entry.digest == digest:
            times[entry.stage].append(link.time)
    return times


def failed_rounds(entries: Iterable[tuple[Link, Entry]], digest: str) -> str:
    """Name a study's rounds that were spent with no release."""
    failures = [entry for _, entry in entries if isinstance(entry, Failure) and entry.digest == digest]
    return ", ".join(f"{failure.stage} {failure.round}" for failure in failures)


def notices(ledger: Standing, entries: Iterable[tuple[Link, Entry]], name: str) -> list[str]:
    """Say if a dataset is over its cap, what its operator has overruled, and which other caps its patients have."""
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
    """Return the text of `node ledger`."""
    lines = []
    with home.ledger() as ledger:
        entries = ledger.entries()
        for dataset in ledger.datasets().values():
            lines.append(f"Dataset {dataset.name}, by {dataset.unit}, colluders = {dataset.colluders}")
            lines += [f"  {line}" for line in _spending_of(ledger, entries, dataset.name)]
        length, head = ledger.head()
    told = decisions(entries)
    if told:
        lines.append("Decisions")
    for time, what, who, note in told:
        line = f"  {time}  {what}"
        if who:
            line += f" By {who}."
        if note:
            line += f" Note: {note}"
        lines.append(line)
    return "\n".join([*lines, f"The chain of {length} entries is intact. Its last hash is {head}"])


def _spending_of(ledger: Ledger, entries: list[tuple[Link, Entry]], name: str) -> Iterator[str]:
    yield from Allowance(ledger.caps(), name).in_words()
    yield from notices(ledger, entries, name)
    if ledger.is_blocked(name):
        yield "Blocked since a restore, until its spending is entered with --spent."
    for digest, account in ledger.accounts().items():
        if account.approval.dataset == name:
            yield f"Study {study_label(account.approval.study, digest)}: {state_of(account)}"
            yield f"  Charged: {charge_of(ledger, account)}"
            for stage, at in release_times(entries, digest).items():
                yield f"  {stage}: {len(at)}, from {at[0]} to {at[-1]}"
            if account.failures:
                yield f"  Spent with no release: {failed_rounds(entries, digest)}"


def verification(home: NodeHome) -> str:
    """Check the chain and the files that it names by hash, and return the text of `node ledger --verify`."""
    with home.approving, home.ledger() as ledger:
        for digest, account in ledger.accounts().items():
            home.proposal(digest)
            if account.has_file_list:
                home.file_list(account.approval)
        require_records(home, ledger)
        for name in ledger.datasets():
            if has_catalogue(home, ledger, name):  # A backup has none.
                read_catalogue(home, ledger, name)
        length, head = ledger.head()
    return (
        f"The chain of {length} entries is intact, and so are the files that it names.\n"
        f"Its last hash is {head}\n"
        "Keep that elsewhere: it is the only way to notice that entries were cut from the end."
    )


def charge_of(ledger: Standing, account: Account) -> str:
    """Say what a study has cost, and whom."""
    if not account.is_charged:
        return "nothing, since nothing was released"
    return Allowance(ledger.caps(), account.approval.dataset).charged(account.approval, account.number)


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
    """Say how far an approved study has come."""
    words = f"{account.state}, {account.releases} of {account.planned} releases sent"
    if account.failures:
        words += f", {account.failures} round{'s' * (account.failures > 1)} failed and spent"
    return words


def study_label(name: str, digest: str) -> str:
    """Return a study's name with the start of its digest, since two studies can have one name."""
    return f"{name} ({digest[:12]})"


def decisions(entries: Iterable[tuple[Link, Entry]], digest: str | None = None) -> list[Told]:
    """Return the entries in words, oldest first, except for rounds and conversions. `digest` keeps one study's."""
    told, studies = [], {}
    for link, entry in entries:
        if isinstance(entry, Approval | Decline):
            studies[entry.digest] = study_label(entry.study, entry.digest)
        words = _in_words(entry, studies)
        is_its_own = isinstance(entry, Approval | Decline | Closing) and entry.digest == digest
        if not words or (digest and not is_its_own):
            continue
        who = note = ""
        if isinstance(entry, Decision) and entry.decided:
            who, note = f"{entry.decided.by} ({entry.decided.login})", entry.decided.note or ""
        told.append((link.time, words, who, note))
    return told


def overruling_in_words(entry: IdsAccepted | OtherNumbering) -> str:
    """Say what the operator has overruled, and why."""
    if isinstance(entry, OtherNumbering):
        return f"Recorded that {entry.dataset} and {entry.other} number their patients differently: {entry.reason}"
    counts = ", ".join(f"{KINDS[kind]}: {count:,}" for kind, count in entry.doubts.items())
    return f"Overruled the identity check of {entry.dataset} ({counts}): {entry.reason}"


def _in_words(entry: Entry, studies: dict[str, str]) -> str | None:
    match entry:
        case Dataset():
            return f"Added {entry.name}, with a cap of ε = {entry.epsilon_cap:g} and δ = {entry.delta_cap:g}."
        case CapRule():
            return f"Charged the cap of {entry.dataset} from now on by {RULES_IN_WORDS[entry.rule]}."
        case Approval():
            return f"Approved {studies[entry.digest]} on {entry.dataset}."
        case Decline():
            return f"Declined {studies[entry.digest]}."
        case Exclusion():
            again = ", which were all entered again after their register was lost" if entry.anew else ""
            return f"Excluded {entry.patients:,} patient id{'s' * (entry.patients != 1)}{again}."
        case Move():
            return f"Moved {entry.dataset} to {entry.path}."
        case Closing(reason="withdrawn"):
            return f"Withdrew from {studies.get(entry.digest)}."
        case Closing(reason="cancelled"):
            return f"Closed {studies.get(entry.digest)}, which its researcher has withdrawn."
        case Closing():
            return f"Closed {studies.get(entry.digest)} as {entry.reason}."
        case Policy():
            ids = "required" if entry.patient_ids else "optional"
            stated = f" A study must state: {', '.join(entry.stated)}." if entry.stated else ""
            minimum = f"{entry.min_hospitals} hospitals and {entry.min_colluders} colluders"
            return f"Set the policy to at least {minimum}, with patient ids {ids}.{stated}"
        case Restored():
            how = "Marked the node as restored from a backup"
            if entry.forgotten:
                how = "Found that the home is an older copy"
            return f"{how}, which closed all open studies and ended all trust."
        case ExclusionsConfirmed():
            return "Confirmed that everybody who should be excluded is."
        case Recovered():
            return f"Took back {len(entry.studies):,} of the studies on {entry.dataset} from a filed export."
        case Trust():
            cards = (f"{card.hospital} ({card.fingerprint}, from {card.source})" for card in entry.cards)
            return f"Trusted {', '.join(cards)}."
        case Distrust():
            return f"Stopped trusting {entry.hospital}."
        case Spent():
            return f"Entered that {entry.dataset} has spent ε = {entry.epsilon:g} and δ = {entry.delta:g}."
        case IdsAccepted() | OtherNumbering():
            return overruling_in_words(entry)
        case Version():
            changes = f"{entry.added:,} added, {entry.changed:,} changed and {entry.gone:,} gone"
            return f"Read {entry.dataset} into version {entry.number} of its catalogue: {changes}."
        case Lost():
            return f"Charged {len(entry.studies)} of the studies on {entry.dataset} to all who may have been in them."
        case Retired():
            return entry.words
    return None
