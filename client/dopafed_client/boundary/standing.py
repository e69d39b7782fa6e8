"""The ledger's rules: what its entries add up to, and which entry may follow.

`Standing.check` refuses an entry that breaks a rule, and `Standing.take` applies one. Neither touches a file, so a
running node and an auditor who replays an export use the same code. The rules that the guarantee rests on are:

- A round is in the plan of an open study, and later than that study's last release or failure (`check_round`).
- A study is charged once, and only to patients who can pay for it (`check_study`, and `Caps`).
- A study's budget comes back only if no round was begun (`Account.is_charged`).
- A restore closes all studies, ends all trust, and stops approvals until what was forgotten is entered again.
"""

from dataclasses import dataclass

from dopafed_client.boundary import entries
from dopafed_client.boundary.caps import Caps
from dopafed_common.errors import UserError, listed
from dopafed_common.identity.keys import MAX_CARDS
from dopafed_common.study.plan import About
from dopafed_common.study.terms import Privacy
from dopafed_common.wire.messages import Refusal, Refused

CONFIRM_EXCLUSIONS = (
    "This node was restored, and has forgotten any exclusion since its backup. Repeat those, or take them from a filed "
    "export with --from-export. Nothing is approved until you then run: dopafed node ledger --exclusions-confirmed"
)


@dataclass
class Account:
    """An approved study, and how far it has come."""

    approval: entries.Approval
    """The study's entry, with the hash that its list of files has now, after any exclusions and moves."""
    number: int
    """Its serial number among the approvals. A study that was withdrawn in time can be approved again."""
    participants: str | None
    """The hash of the list of those who were charged, once there is one."""
    releases: int = 0
    failures: int = 0
    last: tuple[int, int] = (0, 0)
    """The stage's index in the plan, and the round's number, of the last release or failure."""
    last_trusted: int = 1
    """How many hospitals shared the noise of the last release, this one included."""
    closed: str | None = None
    """Why the study is closed, or None while it is open."""
    is_lost: bool = False
    """Whether the list of those who were charged has been lost."""

    @property
    def planned(self) -> int:
        """How many rounds the study has in all its stages."""
        return sum(stage.rounds for stage in self.approval.stages)

    @property
    def has_begun(self) -> bool:
        return self.releases + self.failures > 0

    @property
    def is_charged(self) -> bool:
        """Whether the study counts. Its budget comes back only if it is known to have closed with no round spent."""
        return self.has_begun or self.closed in (None, "restored")

    @property
    def needs_upgrade(self) -> bool:
        """Whether only its list of files says who was in it, as for a study that is older than the catalogue."""
        return self.participants is None and not self.is_lost

    @property
    def has_file_list(self) -> bool:
        """Whether the study's list of files is still needed. It has ids and paths, so it is kept no longer."""
        return not self.closed or self.needs_upgrade

    @property
    def state(self) -> str:
        if self.closed == "restored":
            return "closed by a restore"
        return self.closed or "approved"

    def place(self, stage: str, number: int) -> tuple[int, int]:
        """Return a round's position in the plan, comparable with `last`. Refuse a round that is not in the plan."""
        for index, planned in enumerate(self.approval.stages):
            if planned.name == stage and 1 <= number <= planned.rounds:
                return index, number
        raise Refused(Refusal.ROUND_NOT_OPEN)


class Standing:
    """The state that a sequence of entries adds up to."""

    def __init__(self) -> None:
        self._approvals = 0
        self._catalogues: dict[str, str] = {}
        self._indexes: dict[str, str] = {}
        self._accounts: dict[str, Account] = {}
        self._declined: dict[str, entries.Decline] = {}
        self._exclusions: list[entries.Exclusion] = []
        self._policy = entries.Policy()
        self._has_unconfirmed_exclusions = False
        self._trusted: dict[str, str] = {}
        self._caps = Caps(lambda: {one.number: one.approval for one in self._accounts.values() if one.is_charged})

    def policy(self) -> entries.Policy:
        """Return the latest policy."""
        self._catch_up()
        return self._policy

    def trusted(self) -> dict[str, str]:
        """Return the other hospitals' identity keys that the operator trusts, by the names on their cards."""
        self._catch_up()
        return self._trusted

    def has_unconfirmed_exclusions(self) -> bool:
        """Return whether a restore may have forgotten exclusions, and the operator has yet to confirm them."""
        self._catch_up()
        return self._has_unconfirmed_exclusions

    def is_blocked(self, name: str) -> bool:
        """Return whether a dataset waits, after a restore, for its spending to be entered."""
        return name in self.caps().blocked

    def datasets(self) -> dict[str, entries.Dataset]:
        """Return the datasets by name."""
        return self.caps().datasets

    def accounts(self) -> dict[str, Account]:
        """Return the account of every study that was ever approved, by its digest."""
        self._catch_up()
        return self._accounts

    def declined(self) -> dict[str, entries.Decline]:
        """Return the studies that were declined and not approved since, by their digests."""
        self._catch_up()
        return self._declined

    def exclusions(self) -> list[entries.Exclusion]:
        """Return all exclusions, oldest first."""
        self._catch_up()
        return list(self._exclusions)

    def caps(self) -> Caps:
        """Return the caps, and what has been spent under them."""
        self._catch_up()
        return self._caps

    def catalogues(self) -> dict[str, str]:
        """Return the hash of each dataset's current catalogue."""
        self._catch_up()
        return self._catalogues

    def indexes(self) -> dict[str, str]:
        """Return the hash of each dataset's index of patients."""
        self._catch_up()
        return self._indexes

    def next_approval(self) -> int:
        """Return the serial number that the next approval will have."""
        self._catch_up()
        return self._approvals + 1

    def open_account(self, digest: str) -> Account:
        """Return a study's account. Refuse a study that is closed or was never approved."""
        account = self.accounts().get(digest)
        if account is None:
            raise Refused(Refusal.NOT_APPROVED)
        if account.closed:
            raise Refused(Refusal.CLOSED)
        return account

    def check_round(self, digest: str, stage: str, number: int) -> None:
        """Refuse a round that is not in an open study's plan, or is not later than its last release or failure."""
        account = self.open_account(digest)
        if account.place(stage, number) <= account.last:
            raise Refused(Refusal.ROUND_NOT_OPEN)

    def check(self, entry: entries.Entry) -> None:
        """Raise UserError or Refused unless `entry` may be the next one."""
        self._catch_up()
        match entry:
            case entries.Dataset():
                self._check_dataset(entry)
            case entries.Version() if entry.number != self._caps.version_of(entry.dataset) + 1:
                raise UserError(f"Version {entry.number} does not follow the last one of {entry.dataset!r}.")
            case entries.Move() if self._caps.datasets[entry.dataset].path == entry.path:
                raise UserError(f"The dataset {entry.dataset!r} is already at {entry.path}.")
            case entries.Approval():
                self.check_study(entry.digest, entry.privacy, entry.about)
                self._caps.check_approval(entry, self._approvals + 1)
                if entry.version:  # An approval without a catalogue is older than this rule.
                    self.check_exclusions()
            case entries.Decline():
                self._check_decline(entry)
            case entries.Release() | entries.Failure():
                self.check_round(entry.digest, entry.stage, entry.round)
            case entries.Closing():
                self.open_account(entry.digest)
            case entries.CapRule():
                self._caps.check_rule(entry)
            case entries.Spent():
                self._caps.check_spent(entry)
            case entries.Trust():
                self._check_trust(entry)
            case entries.Distrust() if entry.hospital not in self._trusted:
                raise UserError(
                    f"This node trusts no hospital named {entry.hospital!r}. It trusts: "
                    f"{', '.join(self._trusted) or 'none'}."
                )

    def check_exclusions(self) -> None:
        """Raise UserError if the operator has yet to confirm the exclusions after a restore."""
        if self.has_unconfirmed_exclusions():
            raise UserError(CONFIRM_EXCLUSIONS)

    def check_study(self, digest: str, privacy: Privacy, about: About) -> None:
        """Refuse a study that is charged already, or that the policy does not allow."""
        known = self.accounts().get(digest)
        if known and known.is_charged:
            raise UserError(f"The study {known.approval.study!r} is already {known.state}.")
        objections = self._policy.objections(privacy, about)
        if objections:
            raise listed("This node's policy does not allow the study. See `dopafed node policy`.", objections)

    def take(self, entry: entries.Entry) -> None:
        """Apply an entry that is in the ledger."""
        match entry:
            case entries.Version():
                self._catalogues[entry.dataset], self._indexes[entry.dataset] = entry.catalogue, entry.index
                self._relist(entry.file_lists)
            case entries.Upgrade():
                self._indexes[entry.dataset] = entry.index
                for digest, participants in entry.participants.items():
                    self._accounts[digest].participants = participants
            case entries.Lost():
                for digest in entry.studies:
                    self._accounts[digest].participants, self._accounts[digest].is_lost = None, True
                if entry.index:
                    self._catalogues.pop(entry.dataset, None)
                    self._indexes.pop(entry.dataset, None)
            case entries.Approval():
                self._approvals += 1
                # In an older ledger, the operator may have gone on without confirming.
                self._has_unconfirmed_exclusions = False
                self._accounts[entry.digest] = Account(entry, self._approvals, entry.participants)
                self._declined.pop(entry.digest, None)
            case entries.Decline():
                self._declined[entry.digest] = entry
            case entries.Release() | entries.Failure():
                account = self._accounts[entry.digest]
                account.last = account.place(entry.stage, entry.round)
                if isinstance(entry, entries.Release):
                    account.releases += 1
                    account.last_trusted = entry.trusted or entry.hospitals
                else:
                    account.failures += 1
            case entries.Closing():
                self._accounts[entry.digest].closed = entry.reason
            case entries.Policy():
                self._policy = entry
            case entries.Trust():
                self._trusted |= {card.hospital: card.fingerprint for card in entry.cards}
            case entries.Distrust():
                del self._trusted[entry.hospital]
            case entries.Restored():
                self._trusted = {}  # The copy may be older than a `Distrust`.
                self._has_unconfirmed_exclusions = True
                for account in self._accounts.values():
                    account.closed = account.closed or "restored"
            case entries.ExclusionsConfirmed():
                self._has_unconfirmed_exclusions = False
            case entries.Exclusion():
                self._exclusions.append(entry)
                self._relist(entry.file_lists)
            case entries.Move():
                self._relist(entry.file_lists)
        self._caps.take(entry)

    def _catch_up(self) -> None:
        """Take the entries that other processes have added. Only a `Ledger` has any."""

    def _relist(self, file_lists: dict[str, str]) -> None:
        """Follow the catalogues and lists of files that were rewritten. `file_lists` has new hashes by old ones."""
        self._catalogues = {name: file_lists.get(sha256, sha256) for name, sha256 in self._catalogues.items()}
        for account in self._accounts.values():
            files = file_lists.get(account.approval.files)
            if files:
                account.approval = account.approval.model_copy(update={"files": files})

    def _check_trust(self, entry: entries.Trust) -> None:
        known = dict(self._trusted)
        for card in entry.cards:
            name = card.hospital
            if name in known:
                raise UserError(
                    f"{card.source} has another key than the card of {name} before it. Ask that hospital why. To "
                    f"replace a trusted card, run `dopafed node distrust {name}` first. No card was trusted."
                )
            other = next((other for other, key in known.items() if key == card.fingerprint), None)
            if other:
                raise UserError(f"{card.source} gives {name} the key of {other}. No card was trusted.")
            known[name] = card.fingerprint
        if len(known) > MAX_CARDS:
            raise UserError(f"A node can trust at most {MAX_CARDS:,} hospitals.")

    def _check_decline(self, entry: entries.Decline) -> None:
        if entry.digest in self._declined:
            raise UserError(f"The study {entry.study!r} is already declined.")
        known = self._accounts.get(entry.digest)
        if known and known.is_charged:
            way = "" if known.closed else " To stop taking part, withdraw from it."
            raise UserError(f"The study {entry.study!r} is already {known.state}.{way}")

    def _check_dataset(self, dataset: entries.Dataset) -> None:
        for known in self._caps.datasets.values():
            # The same files may serve another dataset with other labels, such as their masks.
            if known.name == dataset.name or (known.path, known.reading) == (dataset.path, dataset.reading):
                raise UserError(
                    f"This node already has the dataset {known.name!r} at {known.path}, and its cap lasts for life. "
                    f"`dopafed node update {known.name}` reads it again, and `dopafed node move` follows it elsewhere."
                )
