"""The ledger's rules: which entry may follow which. Its state is whatever the verified chain adds up to."""

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from dopafed_client.consent.chain import Chain
from dopafed_client.consent.entries import ENTRY, Approval, Closing, Dataset, Entry, Release
from dopafed_common.errors import UserError
from dopafed_common.wire.messages import Refusal, Refused


@dataclass
class Account:
    approval: Approval
    releases: int = 0
    last: tuple[int, int] = (0, 0)
    """The stage's place and the round of the last release."""
    closed: str | None = None

    @property
    def is_charged(self) -> bool:
        """A study's budget comes back only if it closed with nothing released."""
        return self.releases > 0 or not self.closed

    def place(self, stage: str, number: int) -> tuple[int, int]:
        for index, planned in enumerate(self.approval.stages):
            if planned.name == stage and 1 <= number <= planned.rounds:
                return index, number
        raise Refused(Refusal.ROUND_NOT_OPEN)


class Ledger:
    """Several processes may hold one open: every question first reads what the others have added."""

    def __init__(self, path: Path) -> None:
        self._chain = Chain(path)
        self._datasets: dict[str, Dataset] = {}
        self._accounts: dict[str, Account] = {}

    def datasets(self) -> dict[str, Dataset]:
        self._catch_up()
        return self._datasets

    def accounts(self) -> dict[str, Account]:
        self._catch_up()
        return self._accounts

    def head(self) -> tuple[int, str]:
        self._catch_up()
        return self._chain.length, self._chain.head

    def remaining(self, name: str) -> tuple[Fraction, Fraction]:
        """ε and δ left under a dataset's cap. Plain sums stay valid when each study is chosen in view of the last."""
        dataset = self.datasets()[name]
        charged = [a.approval for a in self._accounts.values() if a.approval.dataset == name and a.is_charged]
        return (
            _decimal(dataset.epsilon_cap) - sum(_decimal(approval.epsilon) for approval in charged),
            _decimal(dataset.delta_cap) - sum(_decimal(approval.privacy.delta) for approval in charged),
        )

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

    def record(self, entry: Entry) -> None:
        """Add an entry if the rules allow it. It is on the disk when this returns."""
        with self._chain.appending(entry.model_dump_json()):
            self.check(entry)
        self._catch_up()

    def check(self, entry: Entry) -> None:
        self._catch_up()
        match entry:
            case Dataset():
                self._check_dataset(entry)
            case Approval():
                self._check_approval(entry)
            case Release():
                self.check_round(entry.digest, entry.stage, entry.round)
            case Closing():
                self.open_account(entry.digest)

    def close(self) -> None:
        self._chain.close()

    def _check_dataset(self, dataset: Dataset) -> None:
        for known in self._datasets.values():
            if known.name == dataset.name or known.path == dataset.path:
                raise UserError(
                    f"This node already has the dataset {known.name!r} at {known.path}. A cap lasts for the life of "
                    "a dataset, so it cannot be added again."
                )

    def _check_approval(self, approval: Approval) -> None:
        if (known := self._accounts.get(approval.digest)) and known.is_charged:
            raise UserError(f"The study {approval.study!r} is already {known.closed or 'approved'}.")
        epsilon, delta = self.remaining(approval.dataset)
        if _decimal(approval.epsilon) > epsilon or _decimal(approval.privacy.delta) > delta:
            raise UserError(
                f"The study costs ε = {approval.epsilon:g} and δ = {approval.privacy.delta:g}, but the cap of "
                f"{approval.dataset!r} has only ε = {float(epsilon):g} and δ = {float(delta):g} left. "
                "Ask the researcher for a study with a smaller budget."
            )

    def _catch_up(self) -> None:
        for body in self._chain.unread():
            match entry := ENTRY.validate_json(body):
                case Dataset():
                    self._datasets[entry.name] = entry
                case Approval():
                    self._accounts[entry.digest] = Account(entry)
                case Release():
                    account = self._accounts[entry.digest]
                    account.last = account.place(entry.stage, entry.round)
                    account.releases += 1
                case Closing():
                    self._accounts[entry.digest].closed = entry.reason


def _decimal(value: float) -> Fraction:
    """The number as it was typed, so that ten studies at 1e-5 fit a cap of 1e-4."""
    return Fraction(repr(value))
