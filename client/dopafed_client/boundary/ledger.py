"""The ledger's rules: which entry may follow which. Its state is whatever the verified chain adds up to."""

from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from dopafed_client.boundary.begun import BegunRound
from dopafed_client.boundary.caps import Caps
from dopafed_client.boundary.chain import Chain, Link
from dopafed_client.boundary.entries import (
    ENTRY,
    Approval,
    CapRule,
    Closing,
    Dataset,
    Entry,
    Failure,
    Policy,
    Release,
    Restored,
    Spent,
)
from dopafed_common.errors import UserError, listed
from dopafed_common.privacy.rules import Budget
from dopafed_common.study.terms import Privacy
from dopafed_common.wire.messages import Refusal, Refused


@dataclass
class Account:
    approval: Approval
    releases: int = 0
    failures: int = 0
    last: tuple[int, int] = (0, 0)
    """The stage's place and the round of the last release or failure."""
    closed: str | None = None

    @property
    def is_charged(self) -> bool:
        """A study's budget comes back only if it closed with no round spent. After a restore, nobody knows."""
        return self.releases + self.failures > 0 or self.closed in (None, "restored")

    @property
    def state(self) -> str:
        return "closed by a restore" if self.closed == "restored" else self.closed or "approved"

    def place(self, stage: str, number: int) -> tuple[int, int]:
        for index, planned in enumerate(self.approval.stages):
            if planned.name == stage and 1 <= number <= planned.rounds:
                return index, number
        raise Refused(Refusal.ROUND_NOT_OPEN)


class Ledger:
    """Several processes may hold one open: every question first reads what the others have added."""

    def __init__(self, path: Path) -> None:
        self._chain = Chain(path)
        self._begun = BegunRound(path)
        self._accounts: dict[str, Account] = {}
        self._path = path
        self._policy = Policy()
        self._caps = Caps(lambda: [account.approval for account in self._accounts.values() if account.is_charged])

    def entries(self) -> list[tuple[Link, Entry]]:
        with closing(Chain(self._path)) as chain:
            return [(link, ENTRY.validate_json(link.body)) for link in chain.unread()]

    def policy(self) -> Policy:
        self._catch_up()
        return self._policy

    def is_blocked(self, name: str) -> bool:
        return name in self.caps().blocked

    def datasets(self) -> dict[str, Dataset]:
        return self.caps().datasets

    def accounts(self) -> dict[str, Account]:
        self._catch_up()
        return self._accounts

    def head(self) -> tuple[int, str]:
        self._catch_up()
        return self._chain.length, self._chain.head

    def caps(self) -> Caps:
        self._catch_up()
        return self._caps

    def remaining(self, name: str) -> Budget:
        """ε and δ left under a dataset's own cap, after the studies on it and on all that share patients with it."""
        return self.caps().balance(self.datasets()[name]).left

    def open_account(self, digest: str) -> Account:
        account = self.accounts().get(digest)
        if account is None or account.closed:
            raise Refused(Refusal.CLOSED if account else Refusal.NOT_APPROVED)
        return account

    def check_round(self, digest: str, stage: str, number: int) -> None:
        """Refuse a round that is not in an open study's plan, or is not later than the last release."""
        account = self.open_account(digest)
        if account.place(stage, number) <= account.last:
            raise Refused(Refusal.ROUND_NOT_OPEN)

    def require_writable(self) -> None:
        """Raise UserError unless a round could be begun and recorded now."""
        self._chain.require_writable()
        self._begun.require_writable()

    def begin_round(self, digest: str, stage: str, number: int) -> None:
        """Spend an open round before any patient is read for it. Unless a release follows, it ends as a failure."""
        self.record_failure()
        self.check_round(digest, stage, number)
        self._begun.write(Failure.model_validate({"digest": digest, "stage": stage, "round": number}))

    def record_failure(self) -> None:
        """Record the round that was begun last as a failure, unless it is recorded already."""
        if failure := self._begun.read():
            with suppress(Refused):
                self.check(failure)  # This spares nearly every round the lock that `record` takes.
                self.record(failure)

    def record(self, entry: Entry) -> None:
        """Add an entry if the rules allow it. It is on the disk when this returns."""
        if isinstance(entry, Closing) and (begun := self._begun.read()) and begun.digest == entry.digest:
            self.record_failure()
        with self._chain.appending(entry.model_dump_json()):
            self.check(entry)
        self._catch_up()

    def check(self, entry: Entry) -> None:
        self._catch_up()
        match entry:
            case Dataset():
                self._check_dataset(entry)
            case Approval():
                self.check_study(entry.digest, entry.privacy)
                self._caps.check_approval(entry)
            case Release() | Failure():
                self.check_round(entry.digest, entry.stage, entry.round)
            case Closing():
                self.open_account(entry.digest)
            case CapRule():
                self._caps.check_rule(entry)
            case Spent():
                self._caps.check_spent(entry)

    def check_study(self, digest: str, privacy: Privacy) -> None:
        """Refuse a study that is charged already, or that the policy does not allow."""
        if (known := self.accounts().get(digest)) and known.is_charged:
            raise UserError(f"The study {known.approval.study!r} is already {known.state}.")
        if objections := self._policy.objections(privacy):
            raise listed("This node's policy does not allow the study. See `dopafed node policy`.", objections)

    def close(self) -> None:
        self._chain.close()

    def _check_dataset(self, dataset: Dataset) -> None:
        for known in self._caps.datasets.values():
            if known.name == dataset.name or known.path == dataset.path:
                raise UserError(
                    f"This node already has the dataset {known.name!r} at {known.path}. A cap lasts for the life of "
                    "a dataset, so it cannot be added again."
                )

    def _catch_up(self) -> None:
        for link in self._chain.unread():
            match entry := ENTRY.validate_json(link.body):
                case Approval():
                    self._accounts[entry.digest] = Account(entry)
                case Release() | Failure():
                    account = self._accounts[entry.digest]
                    account.last = account.place(entry.stage, entry.round)
                    account.releases += isinstance(entry, Release)
                    account.failures += isinstance(entry, Failure)
                case Closing():
                    self._accounts[entry.digest].closed = entry.reason
                case Policy():
                    self._policy = entry
                case Restored():
                    for account in self._accounts.values():
                        account.closed = account.closed or "restored"
            self._caps.take(entry)
