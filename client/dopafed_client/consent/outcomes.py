"""What the officer is told after a decision, by a command and by the console alike."""

from dopafed_client.boundary.entries import Approval, Decline
from dopafed_client.boundary.standing import Account
from dopafed_client.consent.exclusion import Outcome
from dopafed_common.errors import MOST_LISTED

NOT_RECALLED = (
    "What has been released cannot be recalled: the patients stay in those noisy sums, and in the models and scores "
    "that were made from them. Their files in the dataset, earlier backups and logs, and models that the hospital made "
    "for itself are not touched."
)


def approved(entry: Approval) -> str:
    return f"Approved {entry.study} on {entry.dataset}, and reserved ε = {entry.epsilon:g} of its cap."


def declined(entry: Decline) -> str:
    return f"Declined {entry.study}. The researcher sees only the word “declined”. You can still approve it later."


def withdrawn(account: Account) -> str:
    if account.releases:
        outcome = f"The {account.releases} releases already sent cannot be recalled, so its budget stays spent."
    elif account.failures:
        outcome = "Nothing was released, but a round was begun on the patients' data, so its budget stays spent."
    else:
        outcome = "Nothing was released, so its budget is returned."
    return f"Withdrew from {account.approval.study}. {outcome}"


def excluded(outcome: Outcome) -> list[str]:
    already = f" {outcome.already:,} {'was' if outcome.already == 1 else 'were'} excluded already." * bool(
        outcome.already
    )
    return [
        f"Excluded {outcome.new:,} patient{'s' * (outcome.new != 1)}.{already} No round that begins from now on uses "
        "the examples that have these ids, and those are purged from the node. The server is not told.",
        NOT_RECALLED,
    ]


def exclusion_warnings(outcome: Outcome) -> list[str]:
    warnings = list(outcome.cautions)
    if unknown := outcome.unknown:
        more = f" and {len(unknown) - MOST_LISTED:,} more" * (len(unknown) > MOST_LISTED)
        warnings.append(
            f"No dataset had {', '.join(map(repr, unknown[:MOST_LISTED]))}{more} when it was last read. Check that "
            "these are the ids that the dataset uses. They stay excluded, in case a later export has them."
        )
    return warnings
