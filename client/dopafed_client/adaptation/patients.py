"""Which of a hospital's images a fit may use, and which no model has trained on, so that they can score all three."""

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from dopafed_client.catalogue.past_studies import Trained, examples_of, trained_on
from dopafed_client.home.folder import FOLDER, LEDGER, NodeHome
from dopafed_common.data.categories import Target
from dopafed_common.data.files import content_hash
from dopafed_common.data.identity import normalised
from dopafed_common.data.inspection import all_readable, inspect_files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import TEST_SHARE, Listing, require_no_problems, warn_of_guesses, with_splits
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Record, Source, files_of, masks_of
from dopafed_common.errors import UserError
from dopafed_common.privacy.assignment import is_held_out
from dopafed_common.study.terms import Study


@dataclass(frozen=True)
class Image:
    """One labelled example."""

    path: Source
    target: Target | list[int]
    patient: str | None


@dataclass(frozen=True)
class LocalImages:
    """The examples that train, those that are scored, and what the report must say of them."""

    training: list[Image]
    scored: list[Image]
    source: str
    """Who is scored, in words."""
    notes: list[str] = field(default_factory=list)


def node_of(run_dir: Path) -> NodeHome | None:
    """Return the node in whose home this run folder lies, if any."""
    folder = run_dir.resolve().parent.parent
    return NodeHome(folder.parent) if folder.name == FOLDER and (folder / LEDGER).is_file() else None


def was_approved(node: NodeHome, study: Study) -> bool:
    """Return whether this node's ledger has an approval of the study."""
    with closing(node.ledger()) as ledger:
        return study.digest in ledger.accounts()


def of_approval(node: NodeHome, study: Study) -> LocalImages:
    """Return the examples of the study's patients at this node, as far as they are still there and unchanged."""
    with closing(node.ledger()) as ledger:
        files, key = examples_of(node, ledger, study), node.patient_key()
    present = [file for file in files if is_unchanged(file.source, file.sha256)]
    notes = []
    if len(present) < len(files):
        notes.append(f"{len(files) - len(present):,} of the study's images have gone or changed, and are left out.")
    # A study by image can hold out one of a patient's images and train on another.
    trained = {file.patient for file in files if not file.held_out} - {None}
    is_scored = [file.held_out and file.patient not in trained for file in present]
    source = "those whom the study held out"
    if not any(file.held_out for file in files):
        is_scored = [is_held_out(file.patient or file.pixels or file.sha256, key, TEST_SHARE) for file in present]
        source = "a fifth of those who were in the study"
        notes.append(
            "The study held nobody out here, so the shared model has trained on the scored patients. Its score and the "
            "adapted one lean high. For a fair comparison, give DATA that has a split 'test' of other patients."
        )
    images = [Image(file.source, file.target, file.patient) for file in present]
    training = [image for image, mark in zip(images, is_scored, strict=True) if not mark]
    scored = [image for image, mark in zip(images, is_scored, strict=True) if mark]
    return LocalImages(training, scored, source, notes)


def of_data(data: Path, reading: ReadOptions, study: Study, node: NodeHome | None) -> LocalImages:
    """Split a dataset's examples. `node` is the one that approved the study, if the run folder lies in its home."""
    terms = study.terms
    listing = require_no_problems(
        terms.model.task.labels.list_examples(data, reading, terms.classes, terms.model.scope)
    )
    notes = []
    warn_of_guesses(listing)
    if node:
        with closing(node.ledger()) as ledger:
            unseen = _unseen(listing, trained_on(node, ledger, study))
    else:
        unseen = set(listing.records)
        notes.append(
            "Only a run folder in a node's home knows who trained the study. If any of the scored patients did, the "
            "shared and the adapted scores lean high."
        )
    if listing.has_splits or len(unseen) == len(listing.records):
        source = "the split 'test'" if listing.has_splits else "a fifth of the data"
        records = with_splits(listing, terms.optimiser.seed, terms.model.ct_window, terms.model.example).records
        training = [record for record in records if record.split in ("train", "val")]
        test = [record for record in records if record.split == "test"]
        scored = [record for record in test if record in unseen or not listing.has_splits]
        if len(scored) < len(test):
            notes.append(
                f"{len(test) - len(scored):,} images are not scored, since the study trained on their patients."
            )
    else:
        source = "the part of the data that the study did not train on"
        training = [record for record in listing.records if record not in unseen]
        scored = [record for record in listing.records if record in unseen]
    if not scored:
        raise UserError(
            f"{listing.source} has no images in {source} that no model trains on, so nothing could be scored. "
            "Give some patients who were not in the study the split 'test'."
        )

    def labelled(records: list[Record]) -> list[Image]:
        targets = terms.model.task.labels.targets(records, terms.classes, listing.source)
        return [Image(record.path, target, record.patient) for record, target in zip(records, targets, strict=True)]

    return LocalImages(labelled(training), labelled(scored), source, notes)


def _unseen(listing: Listing, trained: Trained) -> set[Record]:
    """Return the records of the patients who did not train the study, by their ids and by their images."""
    if trained.has_ids and not listing.has_patients:
        raise UserError(
            f"The study's files have patient ids and {listing.source} has none, so its patients cannot be kept from "
            "being scored. Give the same options as when the dataset was added, such as --patient-column, or "
            "leave out DATA."
        )
    found = zip(listing.files, all_readable(inspect_files(listing.files)), strict=True)
    used = {path for path, one in found if trained.has_image(one.sha256) or trained.has_image(one.pixels)}
    seen = {r for r in listing.records if trained.has_patient(r.patient) or not used.isdisjoint(files_of(r.path))}
    ids = {normalised(record.patient) for record in seen if record.patient}
    return {r for r in listing.records if not (r.patient and normalised(r.patient) in ids)} - seen


def is_unchanged(source: Source, sha256: str) -> bool:
    """Return whether an example's files and masks still have the hashes that were approved."""
    try:
        masks_are_unchanged = all(content_hash(Path(mask.path)) == mask.sha256 for mask in masks_of(source))
        return masks_are_unchanged and content_hash(source) == sha256
    except ImageError:
        return False
