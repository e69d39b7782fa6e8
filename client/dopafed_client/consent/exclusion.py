"""Excluding patients: recording it, and purging what the home has of them.

The ledger's entry is the one step that decides. The new register, catalogues and lists of files are written before it,
and the old ones are removed after it. A running node obeys the register from its next round.

An exclusion must never fail in silence. It raises a flag before it begins, and if it fails or is killed, the flag stays
and the node releases nothing until the same exclusion succeeds.
"""

import functools
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass

from filelock import Timeout

from dopafed_client.boundary.entries import Budgets, Exclusion
from dopafed_client.boundary.file_list import FileList, Part
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import image_pseudonym, keyed_hash, pseudonym
from dopafed_client.catalogue.budgets import Histories
from dopafed_client.catalogue.patients import PatientIndex, is_among, read_index, upgrade_home
from dopafed_client.catalogue.skipped import forget_skipped
from dopafed_client.catalogue.stored import CataloguedImage, has_catalogue, keep_catalogue, read_catalogue
from dopafed_client.consent.datasets import chosen_dataset
from dopafed_client.consent.patient_ids import Matches, known_pseudonyms, match_ids, refuse_given_id
from dopafed_client.consent.uses import Patients
from dopafed_client.home.folder import FAILED_EXCLUSION, NodeHome, raised_flag
from dopafed_client.home.purge import locked, purge
from dopafed_client.home.register import Excluded, Register, keep_register, read_register
from dopafed_common.data.identity import normalised
from dopafed_common.errors import MAX_LISTED, UserError
from dopafed_common.inputs.cache import owner_tag

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """What an exclusion has done."""

    matches: Matches
    new: int
    """How many ids were not excluded before, unknown ones included."""
    already: int
    new_patients: int
    """This and the next count only the ids that match a patient."""
    already_patients: int
    cautions: list[str]
    """Where the patients may still be, under another id or none."""


class _Holdings:
    """All that a home has of its patients, as far as it can be read. Damage must not stop a patient who withdraws."""

    def __init__(self, home: NodeHome, ledger: Ledger) -> None:
        self.indexes: dict[str, PatientIndex] = {}
        self.catalogues: dict[str, list[CataloguedImage]] = {}
        self.file_lists: dict[str, FileList] = {}
        """By the digest of each study that still has one."""
        for name in ledger.datasets():
            with _despite_damage():
                self.indexes[name] = read_index(home, ledger, name)
            with _despite_damage():
                self.catalogues[name] = read_catalogue(home, ledger, name) if has_catalogue(home, ledger, name) else []
        for digest, account in ledger.accounts().items():
            if account.has_file_list:
                with _despite_damage():
                    self.file_lists[digest] = home.file_list(account.approval)


@contextmanager
def _despite_damage() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        log.warning("%s Then repeat the exclusion, to purge that file. The exclusion holds meanwhile.", error)


def exclude(
    home: NodeHome,
    ids: Sequence[str],
    dataset: str | None = None,
    *,
    anew: bool = False,
    confirm: Callable[[Matches], bool] | None = None,
) -> Outcome:
    """Exclude patients. `dataset` says in whose numbering the ids are. With `anew`, they are all of a lost register.

    If some ids match no patient, `confirm` is asked first, while no lock is held. With nobody to ask, those ids are
    excluded too, since a later export may have them.
    """
    if confirm:
        with _stopping_the_node_on_failure(home, ids, dataset, settles=False), _turn(home), locked(home) as ledger:
            matches = _matches(home, ledger, ids, dataset)
        if matches.unknown and not confirm(matches):
            raise UserError("Nobody was excluded, not even the patients whose ids match. Correct the ids.")
    with ExitStack() as held:
        with _stopping_the_node_on_failure(home, ids, dataset, settles=True):
            held.enter_context(_turn(home))
            ledger = held.enter_context(locked(home))
            matches = _matches(home, ledger, ids, dataset)
            patients = Patients.of(home, ledger, matches.ids, dataset)
            if anew:
                with _as_mistake():
                    _require_lost(home, ledger)
            before = [] if anew else read_register(home, ledger.exclusions()).patients
            already = {one.pseudonym for one in before if one.dataset in (None, dataset)} & patients.ids.keys()
            new = [
                Excluded(pseudonym=one, dataset=dataset, exclusion=len(ledger.exclusions()) + 1)
                for one in sorted(patients.ids.keys() - already)
            ]
            register, holdings = _record(home, ledger, before, new, anew)
        if anew:  # All the patients have just been given again.
            for flag in home.failed_exclusions():
                flag.unlink()
        cautions = list(_out_of_reach(ledger, holdings, patients, register))
        try:
            _purge(home, ledger, register)
        except (UserError, OSError) as error:
            cautions.append(f"The exclusion holds, but its purge failed. Repeat it when this is fixed: {error}")
    matched = {pseudonym(patients.key, patient) for patient in matches.matched}
    return Outcome(matches, len(new), len(already), len(matched - already), len(matched & already), cautions)


def _matches(home: NodeHome, ledger: Ledger, ids: Sequence[str], dataset: str | None) -> Matches:
    if dataset is not None:
        ledger.head()  # A damaged ledger is no mistake of the operator's.
        with _as_mistake():
            chosen_dataset(ledger, dataset)
    patients = Patients.of(home, ledger, ids, dataset)
    with suppress(UserError, OSError):  # Recording the exclusion says what is damaged.
        upgrade_home(home, ledger)
    known = known_pseudonyms(home, ledger, patients.datasets)
    with suppress(UserError):
        # An earlier release took an excluded patient out of its index. Their images show that it had them.
        register = read_register(home, ledger.exclusions())
        known.update(one.pseudonym for one in register.patients if one.pictures and one.dataset in (None, dataset))
    matches = match_ids(ids, lambda patient: pseudonym(patients.key, patient) in known)
    with _as_mistake():
        refuse_given_id(home, matches.ids)
    return matches


def exclude_again(home: NodeHome, ledger: Ledger, filed: Register) -> int:
    """Exclude those of another copy's register who are not excluded here, and return how many they are."""
    before, number = read_register(home, ledger.exclusions()).patients, len(ledger.exclusions()) + 1
    known = {(one.pseudonym, one.dataset) for one in before}
    new = [
        one.model_copy(update={"exclusion": number})
        for one in filed.patients
        if (one.pseudonym, one.dataset) not in known
    ]
    register, _ = _record(home, ledger, before, new, anew=False)
    _purge(home, ledger, register)
    return len(new)


class _Mistake(UserError):
    """The operator has asked for something that cannot be meant, so no exclusion is owed."""


@contextmanager
def _as_mistake() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise _Mistake(str(error)) from None


@contextmanager
def _stopping_the_node_on_failure(
    home: NodeHome, ids: Sequence[str], dataset: str | None, *, settles: bool
) -> Iterator[None]:
    """Leave a flag unless the block succeeds, even if the process is killed. With `settles`, success ends an older one.

    The flag is made first, and the node overlooks it for as long as it is locked.
    """
    asked = repr((dataset, sorted(set(map(normalised, ids)))))
    name = keyed_hash(home.identity.private_bytes_raw(), "exclusion", asked)  # The patient key may be the fault.
    own = home.folder / f"{name}.{secrets.token_hex(4)}{FAILED_EXCLUSION}"
    meanwhile = "Until then, this node releases nothing."
    with ExitStack() as locking:
        try:
            locking.enter_context(raised_flag(own))
        except OSError:
            meanwhile = "STOP THE NODE until then, since it could not be told."
        try:
            yield
        except _Mistake:
            own.unlink(missing_ok=True)
            raise
        except (Exception, KeyboardInterrupt) as error:
            raise UserError(
                f"The patients are NOT excluded. {str(error) or repr(error)}\n"
                f"Fix that, and repeat the exclusion. {meanwhile}"
            ) from None
        own.unlink(missing_ok=True)
        if settles:
            for earlier in home.failed_exclusions():
                if earlier.name.startswith(name):
                    earlier.unlink(missing_ok=True)


def _record(
    home: NodeHome, ledger: Ledger, before: list[Excluded], new: list[Excluded], anew: bool
) -> tuple[Register, _Holdings]:
    """Take the excluded patients out of the home's files, and record an entry if that or the register has changed."""
    with suppress(UserError):  # What is damaged is named below.
        upgrade_home(home, ledger)
    holdings = _Holdings(home, ledger)
    register, file_lists = _take_out(home, ledger, holdings, [*before, *new])
    if new or file_lists:
        budgets: Budgets = {}
        with suppress(UserError):
            budgets = Histories(home, ledger, holdings.indexes).counted(register)
        sha256 = keep_register(home, register)
        ledger.record(
            Exclusion(patients=len(new), register_hash=sha256, file_lists=file_lists, budgets=budgets, anew=anew)
        )
    return register, holdings


def _purge(home: NodeHome, ledger: Ledger, register: Register) -> None:
    for digest, account in ledger.accounts().items():
        if not account.closed:
            forget_skipped(home, digest, register.pseudonyms(account.approval.dataset, ledger.caps()))
    purge(home, ledger)


def _take_out(
    home: NodeHome, ledger: Ledger, holdings: _Holdings, excluded: list[Excluded]
) -> tuple[Register, dict[str, str]]:
    """Store each catalogue and list without the excluded. Return the register, and the new hashes by the old."""
    key, caps, hashes = home.patient_key(), ledger.caps(), {}
    pseudonym_of = functools.cache(functools.partial(pseudonym, key))
    register = Register.of(key, excluded)
    image_hashes: dict[tuple[str, str], set[str]] = defaultdict(set)  # By dataset and pseudonym.

    def goes(name: str, barred: set[str], patient: str | None, files: Iterable[Part]) -> bool:
        """Return whether the files are an excluded patient's, and if so note their hashes for the register."""
        if not patient or pseudonym_of(patient) not in barred:
            return False
        known = (one for part in files for one in (part.sha256, part.pixels, owner_tag(part.path)) if one)
        image_hashes[name, pseudonym_of(patient)].update(image_pseudonym(key, one) for one in known)
        return True

    for name, images in holdings.catalogues.items():
        barred = register.pseudonyms(name, caps)
        kept = [one for one in images if not goes(name, barred, one.patient, [Part(one.path, one.sha256, one.pixels)])]
        if len(kept) < len(images):
            holdings.catalogues[name] = kept
            hashes[ledger.catalogues()[name]] = keep_catalogue(home, kept)
    for digest, files in holdings.file_lists.items():
        approval = ledger.accounts()[digest].approval
        barred = register.pseudonyms(approval.dataset, caps)
        left = [one for one in files.files if not goes(approval.dataset, barred, one.patient, one.files)]
        if len(left) < len(files.files):
            holdings.file_lists[digest] = FileList(files=left)
            hashes[approval.files] = home.keep_file_list(holdings.file_lists[digest])

    def with_images(one: Excluded) -> Excluded:
        own = set(one.pictures)
        for name in (name for name in ledger.datasets() if one.holds_for(name, caps)):
            member = holdings.indexes[name].members.get(one.pseudonym) if name in holdings.indexes else None
            own.update(image_hashes[name, one.pseudonym], member.images if member else ())
        return one.model_copy(update={"pictures": sorted(own)})

    return Register.of(key, list(map(with_images, excluded))), hashes


def _out_of_reach(ledger: Ledger, holdings: _Holdings, patients: Patients, register: Register) -> Iterator[str]:
    """Find signs that the patients are still there under another id, or under none."""
    key = patients.key
    image_hashes = set[str]().union(*(one.pictures for one in register.patients if one.pseudonym in patients.ids))
    twins = {
        image.patient
        for images in holdings.catalogues.values()
        for image in images
        if image.patient and is_among(image, image_hashes, key)
    }
    renumbered = set()
    for digest, files in holdings.file_lists.items():
        name = ledger.accounts()[digest].approval.dataset
        for file in files.files:
            own = (image_pseudonym(key, part.pixels or part.sha256) for part in file.files)
            if image_hashes and file.patient and not image_hashes.isdisjoint(own):
                twins.add(file.patient)
        current = {image.patient for image in holdings.catalogues.get(name, ())}
        if current and name in patients.datasets and any(file.patient not in current for file in files.files):
            renumbered.add(name)
    if twins:
        yield (
            f"This node has the same images under {', '.join(map(repr, sorted(twins)[:MAX_LISTED]))}, who are NOT "
            "excluded. If those are the same patients, exclude those ids too."
        )
    for name in sorted(renumbered):
        yield (
            f"An open study has ids that {name} no longer has. If a patient had another id when it was approved, they "
            "are still in it, so exclude that id too."
        )
    for name in patients.datasets:
        version = ledger.caps().versions.get(name)
        has_ids = version.layout.has_patients if version else ledger.datasets()[name].unit == "patient"
        if not has_ids:
            yield (
                f"{name} has examples with no patient id, which no exclusion reaches. If any are these patients', "
                f"delete those files, run `dopafed node update {name}`, and restart the node."
            )


def _turn(home: NodeHome) -> AbstractContextManager[object]:
    """Take the lock `approving`, and tell the operator if that means waiting."""
    try:
        return home.approving.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for an approval, an update, a move or a backup. The patients are not excluded yet.")
        return home.approving.acquire()


def _require_lost(home: NodeHome, ledger: Ledger) -> None:
    try:
        read_register(home, ledger.exclusions())
    except UserError:
        return
    raise UserError("The node's register of excluded patients is sound. Leave out --anew, which would empty it.")
