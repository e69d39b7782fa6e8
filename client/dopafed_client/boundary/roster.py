"""A round's list of hospitals: agreeing keys with them, and counting those that share the noise."""

from collections.abc import Iterable

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dopafed_common.identity.keys import SignedKey
from dopafed_common.privacy.masks import Masker
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import Refusal, Refused


class Agreement:
    """This hospital's part in one study's masks. A restart makes a new one."""

    def __init__(self, study: Study, own_key: SignedKey, masker: Masker) -> None:
        self.study = study
        self.own_key = own_key
        self.masker = masker
        self._accepted: list[SignedKey] | None = None

    @classmethod
    def new(cls, study: Study, hospital: str, identity: Ed25519PrivateKey) -> "Agreement":
        masker = Masker()
        return cls(study, SignedKey.sign(hospital, identity, masker.public_key, study), masker)

    def accept(self, roster: list[SignedKey], trusted: Iterable[str] = ()) -> int:
        """Agree keys with the roster's other hospitals, or refuse.

        Returns T: how many of the roster's keys are signed by this hospital's identity key or by a `trusted` one.
        """
        if roster != self._accepted:
            if (
                len(roster) not in self.study.terms.round_sizes
                or len({key.hospital for key in roster}) < len(roster)
                or self.own_key not in roster
                or not all(key.is_genuine(self.study) for key in roster)
            ):
                raise Refused(Refusal.BAD_ROSTER)
            try:
                self.masker.agree([bytes.fromhex(key.key) for key in roster if key != self.own_key])
            except ValueError:
                raise Refused(Refusal.BAD_ROSTER) from None
            self._accepted = list(roster)
        identities = self.study.terms.hospitals
        return len({identities[key.hospital] for key in roster} & {identities[self.own_key.hospital], *trusted})
