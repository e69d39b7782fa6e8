"""The operator's decisions about studies: approving, declining, withdrawing, and the policy that they must meet.

The server sees whether and when a hospital approves, and neither may depend on a patient. So `approve` has four steps:

- It checks the study against the ledger. This and a fault of the machine are all that can refuse a study.
- In a window, it selects the examples of the patients who can pay, tries their files and embeds them.
- It tells the operator what the study will use, and asks them to confirm. No lock is held meanwhile.
- It checks again, selects again in a second window, stores the list of files, and records the approval.
"""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from dopafed_client.boundary.entries import Approval, Closing, Dataset, Decline, Policy
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pacing import Capacity, Pacer
from dopafed_client.boundary.standing import Account
from dopafed_client.catalogue import patients
from dopafed_client.catalogue.budgets import Histories
from dopafed_client.catalogue.patients import upgrade_home
from dopafed_client.catalogue.selection import Selection, Skipped, select
from dopafed_client.catalogue.skipped import keep_skipped, selection_in_words
from dopafed_client.catalogue.stored import CataloguedImage, read_catalogue, require_catalogue
from dopafed_client.catalogue.trial import Embed, Trial, try_examples
from dopafed_client.consent.cards import CHANGED, fingerprints, missing_cards
from dopafed_client.consent.charges import Quote, record_charge, record_conversions
from dopafed_client.consent.datasets import chosen_dataset
from dopafed_client.home.cluster import cluster_of, connected
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.purge import clear_up, locked, purging_seconds
from dopafed_client.home.register import Register, read_register
from dopafed_common.data.categories import group_names
from dopafed_common.data.column_values import unit_problem
from dopafed_common.data.inspection import FIX_FILES
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.text import class_key
from dopafed_common.display import Progress, silent
from dopafed_common.errors import RunError, UserError, listed
from dopafed_common.inputs.backbones.files import pinned_backbone
from dopafed_common.study.guarantee import guarantee
from dopafed_common.study.terms import Study, Terms
from dopafed_common.wire.messages import Refused

if TYPE_CHECKING:
    from dopafed_client.boundary.embedding import Place

log = logging.getLogger(__name__)

_WITHDRAWN = "The researcher has withdrawn that study, so it cannot be approved."
_LISTS_IN_AN_APPROVAL = 4
"""An approval goes through the catalogue, the patients' histories and the selection, and writes what it has found."""
_SECONDS_A_CELL = 4e-5
"""The time that it takes to load, read and store one cell of an offered column."""


@dataclass(frozen=True)
class _Request:
    """A study and a dataset that the ledger's rules allow together."""

    study: Study
    dataset: Dataset
    reading: ReadOptions
    quote: Quote
    fingerprints: dict[str, str]


@dataclass(frozen=True)
class _Draft:
    """What a study would use of a dataset's current catalogue."""

    images: list[CataloguedImage]
    selection: Selection
    histories: Histories
    register: Register
    keys: list[patients.Keys]
    """The members that each image belongs to."""
    charged: list[patients.Keys]
    """The same, for the images of those who can pay and are not excluded."""


def approve(
    home: NodeHome,
    digest: str,
    dataset_name: str | None,
    *,
    changed_keys: bool = False,
    aliases: Mapping[str, str] | None = None,
    series_aliases: Mapping[str, str] | None = None,
    channel_aliases: Mapping[str, str] | None = None,
    column_aliases: Mapping[str, str] | None = None,
    confirm: Callable[[list[str]], bool] = lambda _: True,
    progress: Progress = silent,
) -> Approval:
    """Embed a study's examples, and then charge it to the patients who can pay and freeze its list of files.

    Aliases add to the dataset's, for this study alone. `confirm` is told what the study will use, once the long work is
    done, and may stop the approval.
    """

    def checked(ledger: Ledger) -> _Request:
        request = _checked(home, ledger, digest, dataset_name, changed_keys)
        reading = request.reading.with_aliases(aliases or {}, series_aliases, channel_aliases)
        return replace(request, reading=reading.with_columns({}, column_aliases or {}))

    try:
        with home.embedding():
            with home.approving, home.ledger() as ledger:  # No purge, which would be outside a window.
                request = checked(ledger)
                version, purging = ledger.caps().versions[request.dataset.name], purging_seconds(ledger)
            terms, pacer = request.study.terms, Pacer(version.capacity)
            _require_usable(terms, home)
            with _embedding(home, request, pacer, purging, progress) as embed:
                selection, trial = _tried(home, request, embed, progress)
            selection = trial.applied(selection)
            if not confirm([*selection_in_words(selection), *_remarks(selection, request)]):
                raise UserError("The study was not approved, and nothing was charged.")
            with home.approving, home.ledger() as ledger:
                request = checked(ledger)
                if ledger.caps().version_of(version.dataset) != version.number:
                    raise UserError(f"{version.dataset!r} was updated meanwhile, so nothing was approved. Try again.")
                with pacer.window(_selecting_seconds(request, pacer.capacity), progress):
                    draft = _draft(home, ledger, request)
                    selection = trial.applied(draft.selection)
                    approval = _entry(home, ledger, request, draft, selection)
                _record(home, ledger, request, approval)
    except RunError:  # As after an interruption, the features stay until the next purge, so another try is quicker.
        raise
    except Exception:
        _purge(home)
        raise
    _purge(home)
    _warn(selection, request)
    return approval


def approve_at_once(home: NodeHome, digest: str, dataset_name: str) -> Approval:
    """Approve for a simulation or a trial, whose server has all the data. A record that does not fit is an error."""
    with locked(home) as ledger:
        request = _checked(home, ledger, digest, dataset_name, changed_keys=False)
        _require_usable(request.study.terms, home)
        draft = _draft(home, ledger, request)
        selection = try_examples(draft.selection, draft.images, request.study.terms).applied(draft.selection)
        problems = [one.words for one in selection.skipped if one.reason != "series"]
        if problems:
            raise listed(FIX_FILES, problems)
        approval = _entry(home, ledger, request, draft, selection)
        _record(home, ledger, request, approval)
    _warn(selection, request)
    return approval


def _checked(home: NodeHome, ledger: Ledger, digest: str, dataset_name: str | None, changed_keys: bool) -> _Request:
    """Return the request, or raise UserError for a reason that follows from the study and the ledger alone."""
    study = home.proposal(digest)
    if home.is_withdrawn(study.digest):
        raise UserError(_WITHDRAWN)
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
    lacking = not_offered(terms, dataset)
    if lacking:
        raise UserError(f"The study asks for {lacking}")
    ledger.check_study(study.digest, terms.privacy, terms.about)
    if ledger.caps().is_recovered(study.digest):
        raise UserError(f"The study {terms.name!r} ran before this node was restored. Ask for it to be proposed anew.")
    upgrade_home(home, ledger)
    ledger.caps().require_room(dataset.name, quote)
    ledger.check_exclusions()
    require_catalogue(home, ledger, dataset.name)
    reading = dataset.reading.model_copy(update={"column_aliases": {}})  # The catalogue's cells have had those.
    return _Request(study, dataset, reading, quote, marks)


def _selecting_seconds(request: _Request, capacity: Capacity) -> float:
    """Return how long it may take to select a full dataset's examples, with all the columns that it offers."""
    cells = capacity.files * len(request.reading.columns)
    return _LISTS_IN_AN_APPROVAL * capacity.listing_seconds + cells * _SECONDS_A_CELL


@contextmanager
def _embedding(
    home: NodeHome, request: _Request, pacer: Pacer, purging: float, progress: Progress
) -> Iterator[Embed | None]:
    """Open the window for the first selection and the trial of its files. Only a backbone needs torch."""
    capacity, terms = pacer.capacity, request.study.terms
    seconds = _selecting_seconds(request, capacity) + capacity.decoding_seconds(terms.model.input) + purging
    if not (terms.model.pin or (terms.distillation and terms.distillation.student.pin)):
        with pacer.window(seconds, progress):
            yield None
        return
    from dopafed_client.boundary.embedding import embedding_ahead

    with (
        _place(home, request.dataset) as place_for,
        embedding_ahead(terms, home.usual_machine(), pacer, seconds, progress, place_for) as embed,
    ):
        yield embed


@contextmanager
def _place(home: NodeHome, dataset: Dataset) -> Iterator[Callable[..., "Place"]]:
    """Give what makes the place of the embedding: the node's cluster if it has one, and else its own machine."""
    from dopafed_client.boundary.embedding import Here

    cluster = cluster_of(home)
    if cluster is None:
        yield Here
        return

    def catalogued() -> set[str]:
        with home.ledger() as ledger:
            images = read_catalogue(home, ledger, dataset.name)
        return {image.path for image in images} | {mask.path for image in images for mask in image.masks}

    with ExitStack() as stack:
        try:
            client = stack.enter_context(connected(cluster, [dataset.path]))
        except UserError as error:  # A cluster that is down for now must not cost the features that it has made.
            raise RunError(str(error)) from None
        from dopafed_client.boundary.cluster import OnCluster

        yield partial(OnCluster, client, catalogued)


class _Excluded(Exception):
    """A patient has been excluded since the examples were selected."""


def _tried(home: NodeHome, request: _Request, embed: Embed | None, progress: Progress) -> tuple[Selection, Trial]:
    """Select the examples and try them. After an exclusion this begins again, and the cache has the rest's features."""
    with home.ledger() as ledger:

        def watching(job: str, done: int, total: int) -> None:
            if len(ledger.exclusions()) > exclusions:
                raise _Excluded
            progress(job, done, total)

        while True:
            with home.approving:
                draft, exclusions = _draft(home, ledger, request), len(ledger.exclusions())
            try:
                with suppress(_Excluded):
                    trial = try_examples(draft.selection, draft.images, request.study.terms, embed, watching)
                    return draft.selection, trial
            finally:
                if len(ledger.exclusions()) > exclusions:
                    _purge(home)


def _draft(home: NodeHome, ledger: Ledger, request: _Request) -> _Draft:
    """Select the study's examples among those of the patients who can pay and are not excluded."""
    dataset, caps, key = request.dataset, ledger.caps(), home.patient_key()
    images = read_catalogue(home, ledger, dataset.name)
    register = read_register(home, ledger.exclusions())
    histories = Histories(home, ledger)
    record_conversions(home, ledger, histories.groups())

    keys = patients.keys_of(images, dataset.unit, key)
    can_pay = histories.who_can_pay(dataset.name, request.quote)
    excluded, barred = register.pseudonyms(dataset.name, caps), register.image_hashes
    unpaid = {place for place, own in enumerate(keys) if own.patient in excluded or not all(map(can_pay, own.members))}
    of_excluded = {place for place, image in enumerate(images) if patients.is_among(image, barred, key)} - unpaid
    layout = caps.versions[dataset.name].layout
    selection = select(images, unpaid | of_excluded, layout, request.reading, request.study.terms, key)
    selection.skipped += [
        Skipped("excluded", 1, images[place].patient, f"{images[place].path} is an excluded patient's image")
        for place in sorted(of_excluded)
    ]
    charged = [own for place, own in enumerate(keys) if place not in unpaid]
    return _Draft(images, selection, histories, register, keys, charged)


def _entry(home: NodeHome, ledger: Ledger, request: _Request, draft: _Draft, selection: Selection) -> Approval:
    """Store the files that the approval names, and return its entry."""
    name, study, terms = request.dataset.name, request.study, request.study.terms
    capacity = ledger.caps().versions[name].capacity
    uses = _uses(selection, draft)
    draft.histories.charge(ledger.next_approval(), name, uses)
    cost = request.quote(ledger.caps().empty(name).measure)
    assert cost is not None
    keep_skipped(home, study.digest, selection)
    participants = patients.Participants(key_check=patients.key_check(home.patient_key()), uses=uses)
    return Approval(
        digest=study.digest,
        study=terms.name,
        dataset=name,
        version=ledger.caps().version_of(name),
        files=home.keep_file_list(selection.file_list),
        participants=patients.keep(home, participants),
        budgets=draft.histories.counted(draft.register),
        reading=request.reading,
        capacity=capacity,
        cache_bytes=capacity.cache_bytes(terms),
        examples=len(selection.files),
        skipped=selection.skipped_counts(),
        epsilon=float(cost.epsilon),
        privacy=terms.privacy,
        hospitals=len(terms.hospitals),
        stages=terms.stages,
        about=terms.about,
    )


def _record(home: NodeHome, ledger: Ledger, request: _Request, approval: Approval) -> None:
    """Record the study's charges in the other caps' measures, and then its approval, which is checked against them."""
    own_measure = ledger.caps().empty(approval.dataset).measure
    for measure, other_cost in request.quote.charges.items():
        if other_cost and measure != own_measure:
            record_charge(ledger, approval.digest, measure, other_cost.epsilon)
    ledger.record(approval)
    if home.is_withdrawn(approval.digest):  # That may have happened during the last window.
        with suppress(Refused):  # The node has just closed it.
            ledger.record(Closing(digest=approval.digest, reason="cancelled"))
        raise UserError(_WITHDRAWN)


def _purge(home: NodeHome) -> None:
    with suppress(UserError, OSError), home.ledger() as ledger:
        clear_up(home, ledger)


def _uses(selection: Selection, draft: _Draft) -> dict[str, tuple[int, int]]:
    """Return each charged member's numbers of training and held-out examples.

    Everybody who can pay is charged, whether or not the study selects anything of theirs.
    """
    uses = {member: (0, 0) for own in draft.charged for member in own.members}
    for file, places in zip(selection.files, selection.places, strict=True):
        for member in {member for place in places for member in draft.keys[place].members}:
            training, held_out = uses[member]
            uses[member] = training + (not file.held_out), held_out + file.held_out
    return dict(sorted(uses.items()))


def not_offered(terms: Terms, dataset: Dataset) -> str:
    """Name the study's columns that a dataset does not offer in its units, and say how to offer them."""
    offered = set(map(class_key, dataset.reading.columns))
    lacking = [name for name in dict.fromkeys([*terms.columns, *terms.model.inputs]) if class_key(name) not in offered]
    if not lacking:
        problem = unit_problem(terms.model.input.covariates, dataset.reading)
        return f"another unit. {problem}, with `dopafed node update {dataset.name}`." if problem else ""
    return (
        f"{', '.join(f'the column {name!r}' for name in lacking)}, which {dataset.name!r} does not offer. To offer "
        f"a column, run: dopafed node update {dataset.name} --columns NAME, or for one that you lack, NAME=none"
    )


def _require_usable(terms: Terms, home: NodeHome) -> None:
    """Fetch and check the study's backbone, which comes from outside, and try it if the study would train it."""
    pin = terms.model.pin
    if pin:
        pinned_backbone(pin, home.backbones)
        if terms.model.is_large:
            from dopafed_common.models.networks import checked_network  # The other commands need no torch.

            checked_network(terms.model, terms.outputs, home.backbones)


def _warn(selection: Selection, request: _Request) -> None:
    if selection.skipped or selection.notes or not selection.files:
        heading, *details = selection_in_words(selection)
        heading += (
            " The server is not told. To fix this before the first round, which is free, run `dopafed node "
            f"withdraw {request.study.digest}`, update the dataset or give aliases, and approve again. To stay out for "
            "this reason could tell the server what your patients lack."
        )
        log.warning("%s", listed(heading, details))
    for remark in _remarks(selection, request):
        log.warning("%s", remark)


def _remarks(selection: Selection, request: _Request) -> Iterator[str]:
    files, terms = selection.files, request.study.terms
    for place, (name, column) in enumerate(terms.columns.items()):
        others = sum(file.groups[place] == len(group_names(column)) - 1 for file in files)
        if others:
            yield f"In the column {name}, {others} examples fall under 'other'. Only the noisy sums tell the server."
    for place, name in enumerate(terms.model.inputs):
        missing = sum(file.values[place] is None for file in files)
        if missing:
            yield f"In the column {name}, {missing:,} of {len(files):,} examples have no value, and count as its mean."
    if files and terms.evaluation and not any(file.held_out for file in files):
        yield "No patient is held out, so this hospital adds only noise to the study's scores."
    if files and not terms.validation and all(file.held_out for file in files):
        yield "Every patient is held out, so this hospital adds only noise to the study's training."
    yield from filter(None, [missing_cards(request.fingerprints, terms)])


def withdraw(home: NodeHome, digest: str) -> Account:
    """Close a study, so that nothing more is released for it, and return its account."""
    study = home.proposal(digest)
    with home.ledger() as ledger:
        try:
            ledger.record(Closing(digest=study.digest, reason="withdrawn"))
        except Refused as refused:
            raise UserError(f"There is nothing to withdraw from: that study is {refused}.") from None
        shutil.rmtree(home.pool_folder(study.digest), ignore_errors=True)
        account = ledger.accounts()[study.digest]
        clear_up(home, ledger)
    return account


def decline(home: NodeHome, digest: str) -> Decline:
    """Record that the hospital will not take part in a study. It can still approve it later."""
    study = home.proposal(digest)
    entry = Decline(digest=study.digest, study=study.terms.name)
    with locked(home) as ledger:
        ledger.record(entry)
    return entry


def change_policy(home: NodeHome, changes: Mapping[str, object]) -> Policy:
    """Set those fields of the policy whose values in `changes` are not None, and return the policy."""
    with home.ledger() as ledger:
        before = ledger.policy().model_copy(update={"decided": None})
        values = before.model_dump() | {key: value for key, value in changes.items() if value is not None}
        policy = Policy.checked(values, "The policy")
        if policy != before:
            ledger.record(policy)
    return policy
