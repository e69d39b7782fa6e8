"""What a node keeps of its patients for life: who has been in each dataset, and whom each study was charged to.

Both hold keyed hashes and counts, and no id or path. Under a cap by image or exam, each of those is a patient here.
`upgrade_home` makes both for the studies that are older than the catalogue.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from dopafed_client.boundary.entries import CapRule, Upgrade
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import image_pseudonym, keyed_hash, pseudonym
from dopafed_client.boundary.standing import Standing
from dopafed_client.catalogue.stored import CataloguedImage, identities
from dopafed_client.home.folder import FILE_LISTS, PATIENT_KEY, PATIENTS, NodeFolder
from dopafed_client.home.register import read_register
from dopafed_common.errors import UserError
from dopafed_common.formats.ledger import CENSUS_FOLDER, census_name, upgraded_patients
from dopafed_common.privacy.stage import Unit
from dopafed_common.schema import Document
from dopafed_common.storage import RESTORE

_FIX = (
    "Without it, this node cannot tell what each patient has spent. Restore that file from a backup, or count the "
    "studies on {name} for all who may have been in them with: dopafed node update {name} --anew"
)


class Member(NamedTuple):
    """A patient, an exam or an image in a dataset's index."""

    first_version: int
    last_version: int
    is_capped: bool
    """Whether the dataset's cap is theirs. It is not for the id of a patient whose images each have the cap."""
    images: tuple[str, ...] = ()
    """Keyed hashes of all the images that a capped member has had."""
    units: tuple[str, ...] = ()
    """The capped members, images or exams, that any other member has had."""


class _Keyed(Document):
    format: Literal[1] = 1
    key_check: str


class PatientIndex(_Keyed):
    """Everybody who has ever been in a dataset."""

    members: dict[str, Member] = Field(default={})
    links: list[tuple[str, str, str]] = Field(default=[])
    """A member, and the dataset and key of another member who has had one of their images and so is the same person."""
    accepted: list[str] = Field(default=[])
    """Keyed hashes of the identity check's warnings that the operator has overruled."""


class Participants(_Keyed):
    """The members whom a study was charged to."""

    uses: dict[str, tuple[int, int]]
    """For each member, how many of their examples the study learns from, and how many it holds out."""


class Keys(NamedTuple):
    """The members whose budgets an image's use is charged to."""

    capped: str
    """The key of the image's patient, of its exam or of the image itself, by the unit of the dataset's cap."""
    patient: str | None

    @property
    def members(self) -> tuple[str, ...]:
        if self.patient is None or self.patient == self.capped:
            return (self.capped,)
        return self.capped, self.patient


_Stored = TypeVar("_Stored", bound=_Keyed)


def key_check(key: bytes) -> str:
    """Return a value that shows which patient key a stored document's hashes are under."""
    return keyed_hash(key, "patients", "")


def keys_of(images: Sequence[CataloguedImage], unit: Unit, key: bytes) -> list[Keys]:
    """Return each image's members, under a cap by `unit`."""

    @functools.cache
    def keys(identity: str, patient: str | None) -> Keys:
        own = pseudonym(key, patient) if patient else None
        return Keys(own if own and unit == "patient" else image_pseudonym(key, identity), own)

    return [keys(identity, image.patient) for identity, image in zip(identities(images, unit), images, strict=True)]


def is_among(image: CataloguedImage, hashes: Set[str], key: bytes) -> bool:
    """Return whether some keyed hashes name this image. A blank image never counts, since many patients have it."""
    if not hashes or image.is_blank:
        return False
    return image_pseudonym(key, image.pixels) in hashes or image_pseudonym(key, image.sha256) in hashes


def extended(
    indexes: Mapping[str, PatientIndex],
    name: str,
    version: int,
    images: Sequence[CataloguedImage],
    keys: Sequence[Keys],
    key: bytes,
) -> PatientIndex:
    """Return the index of the dataset `name` with a new version added. `keys` has the members of each image."""
    hashes: dict[str, set[str]] = defaultdict(set)
    units: dict[str, set[str]] = defaultdict(set)
    # An index that is older than the catalogue may know an image only by the hash of its file.
    file_hashes: dict[str, set[str]] = defaultdict(set)
    has_old_members = any(one.first_version == 0 for index in indexes.values() for one in index.members.values())
    for image, own in zip(images, keys, strict=True):
        own_hashes = hashes[own.capped]  # A member who has only blank images is listed too.
        if not image.is_blank:
            own_hashes.add(image_pseudonym(key, image.pixels))
            if has_old_members:
                file_hashes[own.capped].add(image_pseudonym(key, image.sha256))
        if own.patient and own.patient != own.capped:
            units[own.patient].add(own.capped)

    index = indexes[name]
    members, links = dict(index.members), set(index.links)
    new_hashes = {}
    for member in [*hashes, *units]:
        before = members.get(member) or Member(version, version, member in hashes)
        own_hashes = hashes.get(member, set()).union(before.images)
        if len(own_hashes) > len(before.images):
            new_hashes[member] = own_hashes.difference(before.images) | file_hashes[member]
        own_units = tuple(sorted(units[member].union(before.units))) if member in units else ()
        members[member] = Member(before.first_version, version, member in hashes, tuple(sorted(own_hashes)), own_units)
    holders = _holders(indexes, set().union(*new_hashes.values()))
    for member, own_hashes in new_hashes.items():
        for image_hash in own_hashes:
            for dataset, other in holders.get(image_hash, ()):
                # Where two of this version have one image, the operator has said that they are different people.
                if dataset != name or (other != member and image_hash not in hashes.get(other, ())):
                    links.add((member, dataset, other))
    return index.model_copy(update={"members": members, "links": sorted(links)})


def _holders(indexes: Mapping[str, PatientIndex], image_hashes: Set[str]) -> dict[str, list[tuple[str, str]]]:
    """Return the members who have had each of some images, each as a dataset and a key."""
    holders = defaultdict(list)
    for name, index in indexes.items():
        for key, member in index.members.items():
            for image_hash in member.images:
                if image_hash in image_hashes:
                    holders[image_hash].append((name, key))
    return holders


def keep(home: NodeFolder, document: _Keyed) -> str:
    """Store an index or a study's participants, and return the hash."""
    return home.keep(PATIENTS, document.model_dump_json().encode())


def read_index(home: NodeFolder, ledger: Standing, name: str) -> PatientIndex:
    """Return a dataset's index, which is empty if the ledger names none."""
    sha256 = ledger.indexes().get(name)
    if sha256 is None:
        return PatientIndex(key_check=key_check(home.patient_key()))
    return _read(PatientIndex, home, sha256, name)


def read_participants(home: NodeFolder, ledger: Standing, digest: str) -> dict[str, tuple[int, int]]:
    """Return the uses of a study's participants, which is nothing if the ledger names no list of them."""
    account = ledger.accounts()[digest]
    if account.participants is None:
        return {}
    return _read(Participants, home, account.participants, account.approval.dataset).uses


def require_records(home: NodeFolder, ledger: Standing) -> None:
    """Raise UserError unless the register, every dataset's index and every study's participants can be read."""
    if ledger.exclusions():
        read_register(home, ledger.exclusions())
    for name in ledger.datasets():
        read_index(home, ledger, name)
    for digest in ledger.accounts():
        read_participants(home, ledger, digest)


def _read(kind: type[_Stored], home: NodeFolder, sha256: str, name: str) -> _Stored:
    fix = _FIX.format(name=name)
    document = kind.checked(home.stored(PATIENTS, sha256, fix), str(home.stored_path(PATIENTS, sha256)))
    if document.key_check != key_check(home.patient_key()):  # Under another key, everybody would look new.
        raise UserError(f"{home.folder / PATIENT_KEY} is not the key under which {name!r} was read. {fix}")
    return document


def upgrade_home(home: NodeFolder, ledger: Ledger) -> None:
    """Give each cap its rule and each dataset its index, if they have none. The caller holds the lock `approving`."""
    for name in list(ledger.datasets()):
        upgrade_dataset(home, ledger, name)


def upgrade_dataset(home: NodeFolder, ledger: Ledger, name: str) -> None:
    """Record one dataset's rule and its index of patients, if it has none. The caller holds the lock `approving`."""
    rule = ledger.caps().first_rule(name)
    if rule:
        ledger.record(CapRule(dataset=name, rule=rule))
    census_path = home.folder / CENSUS_FOLDER / census_name(name)
    accounts = [one for one in ledger.accounts().values() if one.approval.dataset == name and one.needs_upgrade]
    if name in ledger.indexes() or not (accounts or census_path.exists()):
        return
    census: dict[str, Any] = {}
    with suppress(OSError, ValueError):  # The lists of files have everybody who has spent anything.
        census = dict(json.loads(census_path.read_bytes()))
    fix = f"{RESTORE} Or count that study for everybody in {name}, with: dopafed node update {name} --anew"
    file_lists = {
        account.approval.digest: json.loads(home.stored(FILE_LISTS, account.approval.files, fix))["files"]
        for account in accounts
    }
    key, unit = home.patient_key(), ledger.datasets()[name].unit
    index, uses = upgraded_patients(census, file_lists, unit, partial(pseudonym, key), partial(image_pseudonym, key))
    check = key_check(key)
    ledger.record(
        Upgrade(
            dataset=name,
            index=keep(home, PatientIndex.model_validate({"key_check": check} | index, strict=False)),
            participants={digest: keep(home, Participants(key_check=check, uses=own)) for digest, own in uses.items()},
        )
    )
