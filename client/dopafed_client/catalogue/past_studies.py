"""Which of a hospital's examples a study had. A closed study keeps no list of files, so they are selected again."""

from dataclasses import dataclass, replace

from dopafed_client.boundary.file_list import ApprovedFile
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import image_pseudonym, pseudonym
from dopafed_client.catalogue.patients import keys_of, read_index, read_participants, upgrade_home
from dopafed_client.catalogue.selection import select
from dopafed_client.catalogue.stored import read_catalogue
from dopafed_client.home.folder import NodeFolder
from dopafed_client.home.purge import locked
from dopafed_common.errors import UserError
from dopafed_common.study.terms import Study


@dataclass(frozen=True)
class Trained:
    """The patients and images that a study may have learned from."""

    key: bytes
    hashes: set[str]
    has_ids: bool

    def has_patient(self, patient: str | None) -> bool:
        """Say whether the study may have learned from the patient with this id."""
        return bool(patient) and pseudonym(self.key, str(patient)) in self.hashes

    def has_image(self, content_hash: str) -> bool:
        """Say whether the study may have learned from the image with this hash."""
        return image_pseudonym(self.key, content_hash) in self.hashes


def trained_on(home: NodeFolder, ledger: Ledger, study: Study) -> Trained:
    """Return the patients and images of this hospital that trained in a study."""
    approval, uses = ledger.accounts()[study.digest].approval, _uses(home, ledger, study)
    members = read_index(home, ledger, approval.dataset).members
    trained = {key for key, (training, _) in uses.items() if training}
    is_by_patient = ledger.datasets()[approval.dataset].unit == "patient"
    has_ids = is_by_patient or not all(members[one].is_capped for one in trained)
    return Trained(home.patient_key(), trained.union(*(members[key].images for key in trained)), has_ids)


def examples_of(home: NodeFolder, ledger: Ledger, study: Study) -> list[ApprovedFile]:
    """Return the present examples of the patients whom a study used. Those that it never learned from are held out."""
    account = ledger.accounts()[study.digest]
    if account.has_file_list:
        return home.file_list(account.approval).files
    dataset, uses, key = ledger.datasets()[account.approval.dataset], _uses(home, ledger, study), home.patient_key()
    images = read_catalogue(home, ledger, dataset.name)
    keys = keys_of(images, dataset.unit, key)
    unused = {place for place, own in enumerate(keys) if not any(uses.get(own.capped, ()))}
    reading = account.approval.reading if account.approval.version else dataset.reading
    selection = select(images, unused, ledger.caps().versions[dataset.name].layout, reading, study.terms, key)
    return [
        replace(file, held_out=not any(uses[keys[place].capped][0] for place in places))
        for file, places in zip(selection.files, selection.places, strict=True)
    ]


def _uses(home: NodeFolder, ledger: Ledger, study: Study) -> dict[str, tuple[int, int]]:
    with locked(home) as own:
        upgrade_home(home, own)
    if ledger.accounts()[study.digest].is_lost:
        raise UserError(
            f"This node no longer knows who was in {study.terms.name}. Copy the run folder out of its home, and give "
            "DATA with a split 'test' of other patients."
        )
    return read_participants(home, ledger, study.digest)
