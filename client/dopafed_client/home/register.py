"""The register of excluded patients. It has keyed hashes and no ids, and the ledger names it by its own hash."""

from typing import Literal

from pydantic import Field

from dopafed_client.boundary.caps import Caps
from dopafed_client.boundary.entries import Exclusion
from dopafed_client.boundary.pseudonyms import keyed_hash
from dopafed_client.home.folder import PATIENT_KEY, REGISTERS, NodeFolder
from dopafed_common.schema import Document, Hex32, Name
from dopafed_common.storage import StoredFileError

_FIX = (
    "This node works on no study until it knows who is excluded. Restore that file from a backup, or give all "
    "excluded patients again, from your own records, to `dopafed node exclude --anew`."
)


class Use(Document):
    """A patient's examples in one study's approved files."""

    training: int = 0
    held_out: int = 0


class Excluded(Document):
    """One excluded patient."""

    pseudonym: str
    dataset: Name | None
    """The dataset in whose numbering the id was given, if the node has several numberings."""
    exclusion: int
    """Which of the ledger's exclusions it was, counted from 1."""
    studies: dict[Hex32, Use] = Field(default={})
    """Their use in each study that an earlier release took them out of. That release kept no list of participants."""
    pictures: list[str] = Field(default=[])
    """Keyed hashes of the patient's approved files, pixels and paths, which show if they return under another id."""

    def holds_for(self, dataset: str | None, caps: Caps) -> bool:
        """Return whether the id means this patient in a dataset."""
        return self.dataset is None or dataset not in caps.other_numberings[self.dataset]


class Register(Document):
    """Everybody who is excluded. `key_check` shows which patient key the hashes are under."""

    format: Literal[1] = 1
    key_check: str
    patients: list[Excluded]

    @classmethod
    def of(cls, key: bytes, patients: list[Excluded]) -> "Register":
        """Return a register of patients whose hashes are under `key`."""
        return cls(key_check=keyed_hash(key, "register", ""), patients=patients)

    @property
    def image_hashes(self) -> set[str]:
        """The keyed hashes of all excluded patients' images."""
        return {image for patient in self.patients for image in patient.pictures}

    def pseudonyms(self, dataset: str | None, caps: Caps) -> set[str]:
        """Return the pseudonyms that are excluded from a dataset."""
        return {one.pseudonym for one in self.patients if one.holds_for(dataset, caps)}


def read_register(home: NodeFolder, exclusions: list[Exclusion]) -> Register:
    """Return the register as the last of `exclusions` left it."""
    empty = Register.of(home.patient_key(), [])
    if not exclusions:
        return empty
    sha256 = exclusions[-1].register_hash
    register = Register.checked(home.stored(REGISTERS, sha256, _FIX), str(home.stored_path(REGISTERS, sha256)))
    if register.key_check != empty.key_check:  # Under another key, no excluded patient would be recognised.
        raise StoredFileError(f"{home.folder / PATIENT_KEY} is not the key under which patients were excluded. {_FIX}")
    return register


def keep_register(home: NodeFolder, register: Register) -> str:
    """Store a register, and return its hash."""
    return home.keep(REGISTERS, register.encoded())
