"""The operator's decisions about a study: approving it, declining it and withdrawing from it."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

from dopafed_client.boundary.entries import Approval, Closing, Dataset, Decline, SkipReason
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.standing import Account
from dopafed_client.catalogue import patients
from dopafed_client.catalogue.budgets import Histories
from dopafed_client.catalogue.selection import Selection, Skipped, select
from dopafed_client.catalogue.skipped import keep_skipped, skipped_in_words
from dopafed_client.catalogue.stored import read_catalogue
from dopafed_client.catalogue.trial import unreadable
from dopafed_client.catalogue.upgrade import upgrade_home
from dopafed_client.consent.charges import Quote, record_charge, record_conversions
from dopafed_client.consent.datasets import chosen_dataset
from dopafed_client.consent.peers import CHANGED, fingerprints, missing_cards
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.purge import clear_up, locked
from dopafed_client.home.register import read_register
from dopafed_common.data.groups import group_names
from dopafed_common.data.inspection import MEND
from dopafed_common.data.reading import Reading
from dopafed_common.data.text import class_key
from dopafed_common.errors import UserError, listed
from dopafed_common.inputs.backbones.files import pinned_backbone
from dopafed_common.progress import Progress, silent
from dopafed_common.study.guarantee import guarantee
from dopafed_common.study.terms import Study, Terms
from dopafed_common.wire.messages import Refused

log = logging.getLogger(__name__)


def approve(
    home: NodeHome,
    digest: str,
    dataset_name: str | None,
    *,
    changed_keys: bool = False,
    aliases: Mapping[str, str] | None = None,
    series_aliases: Mapping[str, str] | None = None,
    column_aliases: Mapping[str, str] | None = None,
    may_skip: bool = True,
    progress: Progress = silent,
) -> Approval:
    """Charge a study to the patients of a dataset's latest version who can pay, and fix its list of files.

    Aliases add to the dataset's, for this study alone. The server sees whether a hospital approves, so all that can
    refuse a study follows from the study, the ledger and the machine. Only a simulation or a trial, whose server has
    all the data, may turn `may_skip` off.
    """
    with locked(home) as ledger:
        study = home.proposal(digest)
        terms, quote = study.terms, Quote(study.terms)
        marks = fingerprints(home, ledger, terms)
        changed = [name for name, mark in marks.items() if mark == CHANGED]
        if changed and not changed_keys:
            raise UserError(
                f"The fingerprint of {', '.join(changed)} is not the one on its card. Ask that hospital, and not the "
                "server, why. Then trust its new card, or approve with --changed-keys and add its noise yourself."
            )
        dataset = chosen_dataset(ledger, dataset_name)
        guarantee(terms)
        reading = dataset.reading.with_aliases(aliases or {}, series_aliases).with_columns({}, column_aliases or {})
        lacking = not_offered(terms, dataset)
        if lacking:
            raise UserError(f"The study asks for {lacking}")
        ledger.check_study(study.digest, terms.privacy, terms.about)
        upgrade_home(home, ledger)
        ledger.caps().require_room(dataset.name, quote)
        ledger.check_exclusions()
        _require_usable(terms, home)
        approval, selection = _reserve(home, ledger, study, dataset, reading, quote, may_skip, progress)
    for warning in filter(None, (*_warnings(approval, selection, terms), missing_cards(marks, terms))):
        log.warning("%s", warning)
    return approval


def _reserve(
    home: NodeHome,
    ledger: Ledger,
    study: Study,
    dataset: Dataset,
    reading: Reading,
    quote: Quote,
    may_skip: bool,
    progress: Progress,
) -> tuple[Approval, Selection]:
    name, terms, caps, key = dataset.name, study.terms, ledger.caps(), home.patient_key()
    images, register = read_catalogue(home, ledger, name), read_register(home, ledger.exclusions())
    histories = Histories(home, ledger)
    record_conversions(home, ledger, histories.groups())

    keys, can_pay = patients.keys_of(images, dataset.unit, key), histories.who_can_pay(name, quote)
    excluded, barred = register.pseudonyms(name, caps), register.pictures
    unpaid = {place for place, own in enumerate(keys) if own.patient in excluded or not all(map(can_pay, own.members))}
    of_excluded = {place for place, image in enumerate(images) if patients.is_among(image, barred, key)} - unpaid
    selection = select(images, unpaid | of_excluded, caps.versions[name].layout, reading, terms, key)
    selection.skipped += [
        Skipped("excluded", 1, images[place].patient, f"{images[place].path} is an excluded patient's image")
        for place in sorted(of_excluded)
    ]
    selection.skipped += unreadable(selection, images, terms, progress)
    problems = [one.words for one in selection.skipped if one.reason != "series"]
    if problems and not may_skip:
        raise listed(MEND, problems)

    uses = _uses(selection, keys, [own for place, own in enumerate(keys) if place not in unpaid])
    histories.charge(ledger.next_approval(), name, uses)
    skipped: Counter[SkipReason] = Counter()
    for one in selection.skipped:
        skipped[one.reason] += one.images
    own_measure = caps.empty(name).measure
    cost = quote(own_measure)
    assert cost is not None
    for measure, other_cost in quote.charges.items():
        if other_cost and measure != own_measure:
            record_charge(ledger, study.digest, measure, other_cost.epsilon)
    keep_skipped(home, study.digest, selection)
    approval = Approval(
        digest=study.digest,
        study=terms.name,
        dataset=name,
        version=caps.version_of(name),
        files=home.keep_file_list(selection.file_list),
        participants=patients.keep(home, patients.Participants(key_check=patients.key_check(key), uses=uses)),
        budgets=histories.counted(register),
        reading=reading,
        examples=len(selection.files),
        skipped=dict(skipped),
        epsilon=float(cost.epsilon),
        privacy=terms.privacy,
        hospitals=len(terms.hospitals),
        stages=terms.stages,
        about=terms.about,
    )
    ledger.record(approval)
    return approval, selection


def _uses(
    selection: Selection, keys: Sequence[patients.Keys], charged: Sequence[patients.Keys]
) -> dict[str, tuple[int, int]]:
    """Everybody who can pay is charged, whether or not the study selects anything of theirs."""
    uses = {member: (0, 0) for own in charged for member in own.members}
    for file, places in zip(selection.files, selection.places, strict=True):
        for member in {member for place in places for member in keys[place].members}:
            training, held_out = uses[member]
            uses[member] = training + (not file.held_out), held_out + file.held_out
    return dict(sorted(uses.items()))


def not_offered(terms: Terms, dataset: Dataset) -> str:
    """Name the study's columns that a dataset does not offer, and say how to offer them."""
    offered = set(map(class_key, dataset.reading.columns))
    lacking = [name for name in terms.columns if class_key(name) not in offered]
    if not lacking:
        return ""
    return (
        f"{', '.join(f'the column {name!r}' for name in lacking)}, which {dataset.name!r} does not offer. To offer "
        f"a column, run: dopafed node update {dataset.name} --columns NAME"
    )


def _require_usable(terms: Terms, home: NodeHome) -> None:
    """A backbone comes from outside, so it is fetched and checked now, and tried if the study would train it."""
    if pin := terms.model.pin:
        pinned_backbone(pin, home.backbones)
        if terms.model.is_large:
            from dopafed_common.models.networks import checked_network  # The other commands need no torch.

            checked_network(terms.model, len(terms.classes), home.backbones)


def _warnings(approval: Approval, selection: Selection, terms: Terms) -> Iterator[object]:
    files = selection.files
    if selection.skipped or selection.notes or not files:
        heading, *details = skipped_in_words(approval, selection.skipped, selection.notes)
        yield listed(
            f"{heading} The server is not told. To mend this before the first round, which is free, run `dopafed node "
            f"withdraw {approval.digest}`, update the dataset or give aliases, and approve again. To stay out for "
            "this reason could tell the server what your patients lack.",
            details,
        )
    for place, (name, column) in enumerate(terms.columns.items()):
        others = sum(file.groups[place] == len(group_names(column)) - 1 for file in files)
        if others:
            yield f"In the column {name}, {others} examples fall under 'other'. Only the noisy sums tell the server."
    if files and terms.evaluation and not any(file.held_out for file in files):
        yield "No patient is held out, so this hospital adds only noise to the study's scores."
    if files and not terms.validation and all(file.held_out for file in files):
        yield "Every patient is held out, so this hospital adds only noise to the study's training."


def withdraw(home: NodeHome, digest: str) -> Account:
    study = home.proposal(digest)
    with closing(home.ledger()) as ledger:
        try:
            ledger.record(Closing(digest=study.digest, reason="withdrawn"))
        except Refused as refused:
            raise UserError(f"There is nothing to withdraw from: that study is {refused}.") from None
        shutil.rmtree(home.pool_folder(study.digest), ignore_errors=True)
        account = ledger.accounts()[study.digest]
        clear_up(home, ledger)
    return account


def decline(home: NodeHome, digest: str) -> Decline:
    study = home.proposal(digest)
    with locked(home) as ledger:
        ledger.record(entry := Decline(digest=study.digest, study=study.terms.name))
    return entry
