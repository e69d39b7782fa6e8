"""The operator's decisions about the node itself: its policy, and what follows a restore from backup."""

from collections.abc import Mapping
from contextlib import closing

from dopafed_client.boundary.entries import CapRule, ExclusionsConfirmed, Policy, Restored, Spent
from dopafed_client.consent.datasets import chosen_dataset
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.purge import clear_up


def change_policy(home: NodeHome, changes: Mapping[str, object]) -> Policy:
    """None changes nothing."""
    with closing(home.ledger()) as ledger:
        before = ledger.policy().model_copy(update={"decided": None})
        values = before.model_dump() | {key: value for key, value in changes.items() if value is not None}
        policy = Policy.checked(values, "The policy")
        if policy != before:
            ledger.record(policy)
    return policy


def mark_restored(home: NodeHome) -> None:
    with closing(home.ledger()) as ledger:
        ledger.record(Restored())
        clear_up(home, ledger)


def confirm_exclusions(home: NodeHome) -> None:
    with closing(home.ledger()) as ledger:
        ledger.record(ExclusionsConfirmed())
    for flag in home.failed_exclusions():
        flag.unlink(missing_ok=True)


def enter_spending(home: NodeHome, dataset: str | None, epsilon: float, delta: float) -> None:
    with closing(home.ledger()) as ledger:
        values = {"dataset": chosen_dataset(ledger, dataset).name, "epsilon": epsilon, "delta": delta}
        ledger.check(spent := Spent.checked(values, "The spending"))
        if (spent.epsilon or spent.delta) and ledger.caps().may_have_had_another_rule(spent.dataset):
            ledger.record(CapRule(dataset=spent.dataset, rule="both"))
        ledger.record(spent)
