"""What the officer is told after a decision, by a command and by the console alike."""

from collections import Counter

from dopafed_client.boundary.entries import Approval, Decline
from dopafed_client.boundary.standing import Account
from dopafed_client.consent.allowance import Allowance
from dopafed_client.consent.datasets import NewVersion
from dopafed_client.consent.exclusion import Outcome
from dopafed_client.consent.statement import charge_of, notices
from dopafed_client.home.folder import NodeFolder
from dopafed_common.display import harmless
from dopafed_common.errors import MAX_LISTED

NOT_RECALLED = (
    "What has been released cannot be recalled: the patients stay in those noisy sums, and in the models and scores "
    "that were made from them. Their files in the dataset, earlier backups and logs, and models that the hospital made "
    "for itself are not touched."
)


def approved(home: NodeFolder, entry: Approval) -> str:
    """Say what an approval has reserved."""
    with home.ledger() as ledger:
        charge = charge_of(ledger, ledger.accounts()[entry.digest])
    return f"Approved {entry.study} on {entry.dataset}, and reserved {charge}."


def read(home: NodeFolder, new: NewVersion) -> list[str]:
    """Say what was read of a dataset, and what has changed."""
    dataset, version, listing = new.dataset, new.version, new.listing
    lines = [f"{subject.capitalize()} come from {origin}." for subject, origin in version.layout.origins.items()]
    if version.layout.table_format:
        lines.insert(0, f"{listing.source.name} is {version.layout.table_format}.")
    lines.append(f"Offered columns: {', '.join(dataset.reading.columns) or 'none'}.")
    if not (version.layout.has_masks or dataset.reading.task):
        labels = Counter(name for record in listing.records if record.split != "public" for name in record.names)
        lines.append(f"Labels: {_most_common(labels)}.")
    kind = "images" if version.layout.has_images else "rows"
    if version.layout.has_splits:
        lines.append(
            f"{kind.capitalize()} by split: {_most_common(Counter(str(image.split) for image in new.images))}."
        )
    contents = f"{len(new.images):,} {kind}"
    if version.layout.has_patients:
        contents += f" of {len({image.patient for image in new.images}):,} patients"
    if version.number == 1 and not version.gone and version.added == version.indexed:
        cap = f"ε = {dataset.epsilon_cap:g} and δ = {dataset.delta_cap:g}"
        lines.append(f"Added {dataset.name}: {contents}. Each {dataset.unit} has a budget of {cap} for life.")
    else:
        lines += [
            f"Version {version.number} of {dataset.name} has {contents}.",
            f"{dataset.unit.capitalize()}s: {version.added:,} added, {version.changed:,} changed, "
            f"{version.gone:,} gone.",
        ]
    if new.renamed:
        lines.append(f"Files that were only renamed: {new.renamed:,}.")
    with home.ledger() as ledger:
        allowance = Allowance(ledger.caps(), dataset.name)
        if allowance.share_spent():
            lines += allowance.in_words()[1:]
        lines += notices(ledger, [], dataset.name)
    return list(map(harmless, lines))


def _most_common(counts: Counter[str]) -> str:
    shown = [f"{name} {count:,}" for name, count in counts.most_common(MAX_LISTED)]
    if len(counts) > len(shown):
        shown.append(f"and {len(counts) - len(shown):,} more")
    return ", ".join(shown)


def declined(entry: Decline) -> str:
    """Say what follows from declining a study."""
    return f"Declined {entry.study}. The researcher sees only the word “declined”. You can still approve it later."


def withdrawn(account: Account) -> str:
    """Say whether a withdrawal has returned the study's budget."""
    if account.releases:
        outcome = f"The {account.releases} releases already sent cannot be recalled, so its budget stays spent."
    elif account.failures:
        outcome = "Nothing was released, but a round was begun on the patients' data, so its budget stays spent."
    else:
        outcome = "Nothing was released, so its budget is returned."
    return f"Withdrew from {account.approval.study}. {outcome}"


def excluded(outcome: Outcome) -> list[str]:
    """Say what an exclusion did. `matches_in_words` lists the ids before this."""
    lines = []
    if outcome.matches.unknown:
        lines.append(
            "An id that matches no patient takes NOBODY out now. It is kept in case a later export has it. If it is "
            "mistyped, the patient is still in every study, so exclude their right id."
        )
    if not outcome.matches.matched:
        return [*lines, "No patient of this node was excluded."]
    count = outcome.new_patients
    sentences = [f"Excluded {count:,} patient{'s' * (count != 1)}."]
    if outcome.already_patients:
        verb = "was" if outcome.already_patients == 1 else "were"
        sentences.append(f"{outcome.already_patients:,} {verb} excluded already.")
    sentences.append(
        "No round that begins from now on uses the examples that have these ids, and those are purged from the node. "
        "The server is not told."
    )
    return [*lines, " ".join(sentences), NOT_RECALLED]
