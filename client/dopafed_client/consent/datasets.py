"""The operator's decisions about a dataset: adding it, reading it again, and following it to another path.

Adding and updating both end in a new version of the dataset's catalogue. All that can refuse a version comes before its
first entry in the ledger, and its files are stored before the entry that names them. So a command that fails or is
killed leaves the last version as it was.
"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dopafed_client.boundary.entries import Dataset, IdsAccepted, Lost, Move, OtherNumbering, Version
from dopafed_client.boundary.faults import DataAbsent, Presence
from dopafed_client.boundary.file_list import FileList
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.catalogue import patients, stored
from dopafed_client.catalogue.budgets import Histories
from dopafed_client.catalogue.patients import upgrade_dataset, upgrade_home
from dopafed_client.catalogue.reading import KnownFiles, as_compared, catalogued, read_dataset, require_unambiguous
from dopafed_client.catalogue.stored import CataloguedImage, capacity_of, hashed_files, keep_catalogue, read_catalogue
from dopafed_client.consent import identity
from dopafed_client.consent.charges import record_conversions
from dopafed_client.consent.identity import NO_OVERRULING, Overruling
from dopafed_client.consent.patient_ids import note_of
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.purge import locked
from dopafed_client.home.register import Register, read_register
from dopafed_common.data.example_types import EXAMPLE_TYPES
from dopafed_common.data.identity import id_warnings, refusal
from dopafed_common.data.listing import Listing, label_file, warn_of_guesses
from dopafed_common.data.read_options import AS_FOUND, PATIENT_OPTIONS, ReadOptions
from dopafed_common.display import Progress, silent
from dopafed_common.errors import UserError, listed
from dopafed_common.privacy.integers import MAX_PATIENTS
from dopafed_common.tasks.table import named_task

log = logging.getLogger(__name__)

NO_DATASET = "This node has no dataset. Add one with: dopafed node add NAME DATA --epsilon-cap E"
_LABEL_FILES = (".csv", ".tsv", ".txt", ".xlsx")


@dataclass(frozen=True)
class NewVersion:
    """What the operator is shown of a dataset that has been read."""

    dataset: Dataset
    version: Version
    listing: Listing
    images: Sequence[CataloguedImage]
    renamed: int


@dataclass(frozen=True)
class _Draft:
    """A version that has passed every check, and of which nothing is stored yet."""

    dataset: Dataset
    listing: Listing
    images: list[CataloguedImage]
    members: set[str]
    """The keys of the version's patients, or of its exams or images under a cap by those."""
    earlier_members: set[str]
    """The same for the version before it."""
    indexes: dict[str, patients.PatientIndex]
    """Every dataset's index, with this version added."""
    register: Register
    overrulings: list[IdsAccepted | OtherNumbering]


def add_dataset(
    home: NodeHome,
    name: str,
    listing: Listing,
    *,
    epsilon_cap: float,
    delta_cap: float,
    unit: str | None,
    colluders: int,
    plain_sums: bool = False,
    reading: ReadOptions = AS_FOUND,
    overruling: Overruling = NO_OVERRULING,
    progress: Progress = silent,
) -> NewVersion:
    """Register a dataset with its cap, and make the first version of its catalogue from `listing`."""
    require_unambiguous(listing)
    if listing.unused_ids and overruling.ids is None:
        raise refusal(listing.unused_ids, listing.source)
    _require_lasting_identity(listing, unit or "patient")
    if unit is None and not listing.has_patients:
        own = EXAMPLE_TYPES[listing.per].unit
        raise UserError(
            f"{listing.source} has no patient ids. Add a 'patient' column, or use --patient-column or "
            f"--patient-pattern. Or protect only single {own}s, with --unit {own}. A patient with several {own}s is "
            "then protected less than ε says."
        )
    values = {
        "name": name,
        "path": _resolved(listing.source),
        "epsilon_cap": epsilon_cap,
        "delta_cap": delta_cap,
        "unit": unit or "patient",
        "colluders": colluders,
        "reading": reading,
        "plain_sums": plain_sums,
    }
    dataset = Dataset.checked(values, "The dataset")
    with locked(home) as ledger:
        if ledger.policy().patient_ids and dataset.unit != "patient":
            raise UserError("This node's policy requires patient ids, and a cap by patient. Add a 'patient' column.")
        ledger.check(dataset)
        upgrade_home(home, ledger)
        known = KnownFiles([], reading, home.patient_key())
        draft = _draft_version(home, ledger, dataset, listing, known, overruling, progress)
        added = _record_version(home, ledger, draft, earlier=[])
        if ledger.is_blocked(name):
            log.warning(
                f"This node was restored from a backup, so {name} is blocked until its spending is entered, even if "
                f"that is 0: dopafed node ledger --dataset {name} --spent EPSILON --spent-delta DELTA"
            )
    return added


def _require_lasting_identity(listing: Listing, unit: str) -> None:
    """Refuse a table in which a row would get a new budget by moving to another line. It has no image to know it by."""
    if not (listing.layout.has_images or (unit == "patient" and listing.has_patients)):
        raise UserError(
            f"{listing.source} names no images, so only a patient's id can tell whose budget a row spends. It needs "
            "the ids in a column 'patient' or in --patient-column, and a cap by patient, so leave out --unit."
        )


def update_dataset(
    home: NodeHome,
    name: str,
    options: Mapping[str, object] | None = None,
    *,
    overruling: Overruling = NO_OVERRULING,
    new_layout: bool = False,
    anew: bool = False,
    progress: Progress = silent,
) -> NewVersion:
    """Read a dataset again into a new version. `options` change how it is read from now on.

    There is a new version even if nothing has changed. The server can see whether a cap has room again, and that must
    not tell it whether a patient has arrived.
    """
    options = options or {}
    with locked(home) as ledger:
        before = chosen_dataset(ledger, name)
        reading = before.reading.changed(options)
        if not named_task(reading.task):
            reading = reading.model_copy(update={"task": None})
        dataset = before.model_copy(update={"reading": reading})
        last = ledger.caps().versions.get(name)
        earlier: list[CataloguedImage] = []
        if not anew:
            with suppress(UserError):  # A catalogue that is lost only makes this slower.
                earlier = read_catalogue(home, ledger, name)
        has_same_ids = all(getattr(dataset.reading, key) == getattr(before.reading, key) for key in PATIENT_OPTIONS)
        known = KnownFiles(earlier if has_same_ids else [], dataset.reading, home.patient_key())
        per = last.per if last and "task" not in options else None
        listing = read_dataset(Path(dataset.path), dataset.reading, per, dataset.unit, known)
        differences = list(stored.changes_of_layout(last.layout, listing.layout, options)) if last else []
        if differences and not new_layout:
            raise listed(
                f"{listing.source} would be read in another way than before. Fix it or give the option, or if the "
                "change is meant, give --new-layout:",
                differences,
            )
        require_unambiguous(listing)
        listing.require_training_images()
        if anew:
            _record_losses(home, ledger)
        upgrade_home(home, ledger)
        draft = _draft_version(home, ledger, dataset, listing, known, overruling, progress)
        updated = _record_version(home, ledger, draft, earlier)
        has_other_ids = last and last.layout.origins.get("patients") != listing.layout.origins.get("patients")
        if has_other_ids and ledger.exclusions():
            log.warning("The ids now come from another source. Exclude the excluded patients under their new ids too.")
    return updated


def move_dataset(home: NodeHome, name: str, data: Path) -> Move:
    """Follow a dataset's files to the same places in another folder. The dataset is not read again."""
    if not data.exists():
        raise UserError(f"There is nothing at {data}. Move or copy the files first.")
    data = Path(os.path.abspath(data))
    with locked(home) as ledger:
        dataset = chosen_dataset(ledger, name)
        move = Move(dataset=name, path=_resolved(label_file(data) or data), file_lists={})
        ledger.check(move)
        root, file_lists = _root(Path(move.path)), {}
        new_path = stored.by_folder(_root(Path(dataset.path)), root)
        images = []
        with suppress(UserError):  # After a restore, there is no catalogue until the data has been found.
            images = [stored.moved_image(image, new_path) for image in read_catalogue(home, ledger, name)]
        lists = _moved_lists(home, ledger, name, new_path)
        try:
            approved = FileList(files=[file for files in lists.values() for file in files.files])
            Presence(approved, lambda: hashed_files(images)).require()
        except DataAbsent:
            raise UserError(
                f"None of the files of {name!r} is at its place under {root}. Check the path, and keep the data's "
                "layout. Other patients are a dataset of their own, for `dopafed node add`."
            ) from None
        if images:
            file_lists[ledger.catalogues()[name]] = keep_catalogue(home, images)
        file_lists |= {sha256: home.keep_file_list(files) for sha256, files in lists.items()}
        move = move.model_copy(update={"file_lists": file_lists})
        ledger.record(move)
    return move


def chosen_dataset(ledger: Ledger, name: str | None) -> Dataset:
    """Return the dataset of this name, or the only one if no name is given."""
    datasets = ledger.datasets()
    if not datasets:
        raise UserError(NO_DATASET)
    if name is None and len(datasets) == 1:
        (name,) = datasets
    if name not in datasets:
        raise UserError(f"Choose one of this node's datasets with --dataset: {', '.join(datasets)}.")
    return datasets[name]


def _draft_version(
    home: NodeHome,
    ledger: Ledger,
    dataset: Dataset,
    listing: Listing,
    known: KnownFiles,
    overruling: Overruling,
    progress: Progress,
) -> _Draft:
    """Read a listing's files and check its ids. This raises every UserError that can refuse the version."""
    identity.refuse_listed_ids([note_of(home)], listing)
    name, unit, caps, key = dataset.name, dataset.unit, ledger.caps(), home.patient_key()
    _require_lasting_identity(listing, unit)
    if unit == "patient" and not listing.has_patients:
        raise UserError(
            f"A cap by patient needs patient ids, and {listing.source} has none. Add a 'patient' column, or use "
            "--patient-column or --patient-pattern."
        )
    indexes = {one: patients.read_index(home, ledger, one) for one in {name, *caps.datasets}}
    for digest in ledger.accounts():  # A damaged list stops the command before anything is stored.
        patients.read_participants(home, ledger, digest)
    index, register = indexes[name], read_register(home, ledger.exclusions())
    numberings = identity.other_numberings(name, overruling, caps.datasets)

    # The ids are checked before the images are decoded, which takes long, and again together with the images.
    accepted = set(index.accepted)
    warnings = [*listing.unused_ids, *id_warnings(listing.identified, listing.header)]
    identity.new_warnings(warnings, accepted, key, overruling, listing)
    apart = {one: set(caps.other_numberings[one]) for one in indexes}
    for other in overruling.numberings:
        apart[name].add(other)
        apart[other].add(name)
    excluded = {one.pseudonym for one in register.patients if one.dataset not in apart[name]}
    images = identity.without_excluded(catalogued(listing, known, progress), register, excluded, key)
    keys, number = patients.keys_of(images, unit, key), caps.version_of(name) + 1
    current = {one.capped for one in keys}
    if len(current) > MAX_PATIENTS:
        raise UserError(f"A dataset can have at most {MAX_PATIENTS:,} {unit}s, and {name!r} has more.")

    indexes[name] = patients.extended(indexes, name, number, images, keys, key)
    versions = {one: caps.version_of(one) for one in caps.versions} | {name: number}
    by_patient = {one: versions[one] for one in versions if caps.datasets.get(one, dataset).unit == "patient"}
    ids = {own.capped: image.patient for own, image in zip(keys, images, strict=True)}
    split = identity.split_persons(indexes, apart, by_patient, ids)
    # Whichever dataset's update joined those ids, the operator is asked once.
    accepted_anywhere = set[str]().union(*(one.accepted for one in indexes.values()))
    accepted |= accepted_anywhere & {identity.warning_hash(key, one) for one in split}
    warnings += [*identity.shared_images(as_compared(images, listing.per), unit), *split]
    overruled = identity.new_warnings(warnings, accepted, key, overruling, listing)
    decisions = identity.acceptance(name, overruling, warnings, overruled)
    accepted |= {identity.warning_hash(key, warning) for warning in overruled}
    indexes[name] = indexes[name].model_copy(update={"accepted": sorted(accepted)})
    previous = {one for one, member in index.members.items() if member.is_capped and member.last_version == number - 1}
    return _Draft(dataset, listing, images, current, previous, indexes, register, [*decisions, *numberings])


def _record_version(home: NodeHome, ledger: Ledger, draft: _Draft, earlier: Sequence[CataloguedImage]) -> NewVersion:
    """Store a version's files, and then record it. `earlier` is the catalogue before it, if that is known."""
    dataset, listing, images, indexes = draft.dataset, draft.listing, draft.images, draft.indexes
    name, unit, caps = dataset.name, dataset.unit, ledger.caps()
    number = caps.version_of(name) + 1
    lists = _moved_lists(home, ledger, name, stored.by_content(images))
    catalogue_hash, index_hash = keep_catalogue(home, images), patients.keep(home, indexes[name])
    file_lists = {sha256: home.keep_file_list(files) for sha256, files in lists.items()}

    last = caps.budgets.get(name)
    if name not in caps.datasets:
        ledger.record(dataset)
        upgrade_dataset(home, ledger, name)
    for entry in draft.overrulings:
        ledger.record(entry)
    histories = Histories(home, ledger, indexes)
    record_conversions(home, ledger, histories.groups())
    changed, renamed = stored.changed_and_renamed(earlier, images, unit) if earlier else (0, 0)
    stayed = len(draft.members & draft.earlier_members)
    patients_before = len(draft.earlier_members) if last is None else sum(group.patients for group in last)
    version = Version(
        dataset=name,
        number=number,
        reading=dataset.reading,
        layout=listing.layout,
        per=listing.per,
        capacity=capacity_of(images, home.patient_key()),
        indexed=sum(member.is_capped for member in indexes[name].members.values()),
        added=len(draft.members) - stayed,
        changed=changed,
        gone=max(0, patients_before - stayed),
        budgets=histories.counted(draft.register, {name: number}),
        file_lists={old: new for old, new in file_lists.items() if old != new},
        catalogue=catalogue_hash,
        index=index_hash,
    )
    ledger.record(version)
    warn_of_guesses(replace(listing, unused_ids=()))
    identity.warn_of_copies(as_compared(images, listing.per), unit)
    return NewVersion(dataset, version, listing, images, renamed)


def _record_losses(home: NodeHome, ledger: Ledger) -> None:
    """Give up the indexes and the studies' participants that cannot be read, and no others."""

    def is_lost(read: Callable[[NodeHome, Ledger, str], object], name: str) -> bool:
        try:
            read(home, ledger, name)
        except UserError:
            return True
        return False

    losses = []
    for name in list(ledger.datasets()):
        is_index_lost = is_lost(upgrade_dataset, name) or is_lost(patients.read_index, name)
        own = [digest for digest, account in ledger.accounts().items() if account.approval.dataset == name]
        studies = [digest for digest in own if is_index_lost or is_lost(patients.read_participants, digest)]
        if is_index_lost or studies:
            losses.append(Lost(dataset=name, index=is_index_lost, studies=studies))
    if not losses:
        raise UserError("The node's record of who has spent what is sound. Leave out --anew.")
    for loss in losses:
        ledger.record(loss)


def _moved_lists(home: NodeHome, ledger: Ledger, name: str, new_path: stored.NewPath) -> dict[str, FileList]:
    lists = {}
    for account in ledger.accounts().values():
        if account.has_file_list and account.approval.dataset == name:
            with suppress(UserError):  # The study waits, and `node check` names its damaged list.
                lists[account.approval.files] = stored.moved_list(home.file_list(account.approval), new_path)
    return lists


def _resolved(source: Path) -> str:
    return str(source.parent.resolve() / source.name)


def _root(source: Path) -> Path:
    """Return what the paths of a dataset's files start from. The old source is usually gone, so its name tells."""
    return source.parent if source.suffix.lower() in _LABEL_FILES and not source.is_dir() else source
