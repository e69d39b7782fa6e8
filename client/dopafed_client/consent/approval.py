"""The operator's decisions: adding a dataset, approving a study and withdrawing from one."""

import hashlib
import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from dopafed_client.boundary.entries import Approval, Closing, Dataset, Decline
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.standing import Account
from dopafed_client.consent.census import NO_OVERRULING, Overruling, take_census
from dopafed_client.consent.charges import quotes, record_quotes
from dopafed_client.consent.exclusion import without_excluded
from dopafed_client.consent.peers import CHANGED, fingerprints
from dopafed_client.consent.reuse import refuse_reuse
from dopafed_client.consent.selection import Selection, select_files
from dopafed_client.home.folder import NodeHome
from dopafed_common.data.inspection import MEND, Inspected, all_readable, inspect_files
from dopafed_common.data.listing import read_listing, survey, warn_of_guesses
from dopafed_common.data.outlines.finding import has_masks
from dopafed_common.data.per import ANY, PER, Scope
from dopafed_common.data.reading import AS_FOUND, Reading
from dopafed_common.data.records import Listing
from dopafed_common.data.text import class_key
from dopafed_common.errors import UserError, listed
from dopafed_common.inputs.backbones.files import pinned_backbone
from dopafed_common.progress import Progress, silent
from dopafed_common.storage import write_whole
from dopafed_common.study.guarantee import guarantee
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.segmentation import Segmentation
from dopafed_common.tasks.table import named_task
from dopafed_common.terminal import harmless
from dopafed_common.wire.messages import Refused

log = logging.getLogger(__name__)

OFFERING = "To offer a column to this study, approve it with --columns."


def with_its_task(data: Path, reading: Reading, scope: Scope, task: str | None) -> Reading:
    """Data that cannot be read as classes and has masks is for segmentation, even if the operator does not say so."""
    if task is not None:
        return reading.model_copy(update={"task": task if named_task(task) else None})
    try:
        survey(data, reading, scope=scope)
    except UserError:
        if has_masks(data, reading, scope):
            return reading.model_copy(update={"task": Segmentation.name})
    return reading


def checked_listing(
    data: Path, reading: Reading, progress: Progress, scope: Scope = ANY
) -> tuple[Listing, Sequence[Inspected]]:
    """A new dataset's records and what decoding found in each file. A problem is refused now, since approval may not.

    Whether a series makes a volume is not asked yet. A PACS export has many that no study will want.
    """
    task = named_task(reading.task)
    listing = task.listing(data, reading, None, scope) if task else read_listing(data, reading, scope=scope)
    warn_of_guesses(listing)
    if not listing.split("train"):
        raise UserError(f"{listing.source} has no images to train on.")
    return listing, all_readable(inspect_files(listing.files, progress))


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
    reading: Reading = AS_FOUND,
    overruling: Overruling = NO_OVERRULING,
    inspected: Sequence[Inspected] | None = None,
) -> Dataset:
    """`inspected` is what decoding found for each file, if the caller has decoded them."""
    if unit == "patient" and not listing.has_patients:
        raise UserError(
            f"A cap by patient needs patient ids, and {listing.source} has none. Add a 'patient' column, or use "
            "--patient-column or --patient-pattern."
        )
    values = {
        "name": name,
        "path": path_of(listing),
        "epsilon_cap": epsilon_cap,
        "delta_cap": delta_cap,
        "unit": unit or ("patient" if listing.has_patients else PER[listing.per].unit),
        "colluders": colluders,
        "reading": reading,
        "plain_sums": plain_sums,
    }
    dataset = Dataset.checked(values, "The dataset")
    with home.approving, closing(home.ledger()) as ledger:
        if ledger.policy().patient_ids and dataset.unit != "patient":
            raise UserError("This node's policy requires patient ids, and a cap by patient. Add a 'patient' column.")
        ledger.check(dataset)
        refuse_reuse(home, ledger, name, listing, inspected)
        take_census(home, ledger, dataset, listing, overruling)
        if ledger.is_blocked(name):
            log.warning(
                "This node was restored from a backup, so %s is blocked until its spending is entered, even if that is "
                "0: dopafed node ledger --dataset %s --spent EPSILON --spent-delta DELTA",
                name,
                name,
            )
    return dataset


def path_of(listing: Listing) -> str:
    return str(listing.source.parent.resolve() / listing.source.name)


def approve(
    home: NodeHome,
    digest: str,
    dataset_name: str | None,
    *,
    changed_keys: bool = False,
    aliases: Mapping[str, str] | None = None,
    series_aliases: Mapping[str, str] | None = None,
    columns: Mapping[str, str] | None = None,
    column_aliases: Mapping[str, str] | None = None,
    overruling: Overruling = NO_OVERRULING,
    even_if_empty: bool = False,
    may_skip: bool = True,
    progress: Progress = silent,
) -> Approval:
    """Reserve a study's budget, and fix its list of files. Aliases and columns add to the dataset's, for it alone.

    The server sees whether a hospital approves, so a record that does not fit the study is skipped and stops nothing.
    Only a simulation or a trial, whose server has all the data, may turn `may_skip` off.
    """
    with home.approving, closing(home.ledger()) as ledger:
        study = home.proposal(digest)
        terms = study.terms
        changed = [name for name, mark in fingerprints(home, ledger, terms).items() if mark == CHANGED]
        if changed and not changed_keys:
            raise UserError(
                f"The fingerprint of {', '.join(changed)} has changed since you confirmed it. Ask that hospital, and "
                "not the server, why. If it confirms this study's digest, approve again with --changed-keys."
            )
        dataset = chosen_dataset(ledger, dataset_name)
        guarantee(terms)
        reading = dataset.reading.with_aliases(aliases or {}, series_aliases)
        reading, by_patient = reading.with_columns(columns or {}, column_aliases or {}), terms.privacy.unit == "patient"
        if lacking := not_offered(terms, reading):
            raise UserError(f"The study asks for {lacking}, which {dataset.name!r} does not offer. {OFFERING}")
        listing = terms.model.task.listing_by_row(
            Path(dataset.path), reading, terms.classes, terms.model.scope, by_patient=by_patient
        )
        take_census(home, ledger, dataset, listing, overruling)
        refuse_reuse(home, ledger, dataset.name, listing)
        selection = select_files(
            without_excluded(home, ledger, dataset.name, listing), terms, home.patient_key(), progress
        )
        files = selection.files.encoded()
        ledger.check_study(study.digest, terms.privacy, terms.about)
        costs = quotes(terms, ledger.caps(), dataset.name)
        approval = Approval(
            digest=study.digest,
            study=terms.name,
            dataset=dataset.name,
            files=hashlib.sha256(files).hexdigest(),
            epsilon=float(costs[0].charge.epsilon),
            privacy=terms.privacy,
            hospitals=len(terms.hospitals),
            stages=terms.stages,
            about=terms.about,
        )
        record_quotes(ledger, study, costs)
        ledger.check(approval)
        _require_usable(terms, home)
        if selection.problems and not may_skip:
            raise listed(MEND, selection.problems)
        if not even_if_empty and not selection.files.part(terms.privacy.unit, held_out=bool(terms.validation)).files:
            raise _nobody_left(dataset, selection)
        write_whole(home.file_list_path(approval.files), files, private=True)
        ledger.record(approval)
    warn_of_guesses(listing)
    if selection.problems:
        log.warning("%s", _skipped(approval, selection, f"{terms.model.per}s"))
    return approval


def not_offered(terms: Terms, reading: Reading) -> str:
    offered = set(map(class_key, reading.columns))
    return ", ".join(f"the column {name!r}" for name in terms.columns if class_key(name) not in offered)


def _require_usable(terms: Terms, home: NodeHome) -> None:
    """A backbone comes from outside, so it is fetched and checked now, and tried if the study would train it."""
    if pin := terms.model.pin:
        pinned_backbone(pin, home.backbones)
        if terms.model.is_large:
            from dopafed_common.models.networks import checked_network  # The other commands need no torch.

            checked_network(terms.model, len(terms.classes), home.backbones)


def _nobody_left(dataset: Dataset, selection: Selection) -> UserError:
    return listed(
        f"No patient of {dataset.name!r} is left to train this study, so it would spend budget and add only noise. "
        "Nothing has been reserved. Mend the data or give aliases, and approve again. The server sees whether you "
        "approve, so staying out for this reason can tell it that no patient here has the classes or the series that "
        "it asked for. To take part all the same, add --even-if-empty.",
        [harmless(problem) for problem in selection.problems],
    )


def _skipped(approval: Approval, selection: Selection, things: str) -> UserError:
    return listed(
        f"The study uses {len(selection.files.files):,} {things}, and skips {selection.skipped:,} and any rows without "
        "a file. The server is not told. To mend this before the first round, which is free, run `dopafed node "
        f"withdraw {approval.digest}`, mend the data or give aliases, and approve again.",
        [harmless(problem) for problem in selection.problems],
    )


def withdraw(home: NodeHome, digest: str) -> Account:
    study = home.proposal(digest)
    with closing(home.ledger()) as ledger:
        try:
            ledger.record(Closing(digest=study.digest, reason="withdrawn"))
        except Refused as refused:
            raise UserError(f"There is nothing to withdraw from: that study is {refused}.") from None
        shutil.rmtree(home.pool_folder(study.digest), ignore_errors=True)
        return ledger.accounts()[study.digest]


def decline(home: NodeHome, digest: str) -> Decline:
    study = home.proposal(digest)
    with home.approving, closing(home.ledger()) as ledger:
        ledger.record(entry := Decline(digest=study.digest, study=study.terms.name))
    return entry


def chosen_dataset(ledger: Ledger, name: str | None) -> Dataset:
    datasets = ledger.datasets()
    if not datasets:
        raise UserError("This node has no dataset. Add one with: dopafed node add NAME DATA --epsilon-cap E")
    if name is None and len(datasets) == 1:
        (name,) = datasets
    if name not in datasets:
        raise UserError(f"Choose one of this node's datasets with --dataset: {', '.join(datasets)}.")
    return datasets[name]
