"""Whether each of a dataset's ids means one person, and what the operator has overruled.

A patient whose images lie under several ids would be clipped and charged several times. So `node add` and `node update`
stop at any sign of that, unless the operator gives a reason to go on. The ledger keeps the reason, and the dataset's
index keeps a keyed hash of each warning, so that the operator is asked about it only once.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

from dopafed_client.boundary.entries import Dataset, IdsAccepted, OtherNumbering
from dopafed_client.boundary.pseudonyms import keyed_hash, pseudonym
from dopafed_client.catalogue import patients
from dopafed_client.catalogue.budgets import ids_of_one_person
from dopafed_client.catalogue.stored import CataloguedImage, identities
from dopafed_client.consent.patient_ids import refuse_id
from dopafed_client.home.register import Register
from dopafed_common.data.identity import IdWarning, images_in_common, is_placeholder, normalised, refusal
from dopafed_common.data.listing import Listing
from dopafed_common.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Overruling:
    """The operator's reasons for going on."""

    ids: str | None = None
    """Why the ids are sound, in spite of the identity check."""
    numberings: Mapping[str, str] = field(default_factory=dict)
    """By the name of another dataset, why the same id means another person there."""

    @property
    def reasons(self) -> list[str]:
        return [self.ids or "", *self.numberings.values()]


NO_OVERRULING = Overruling()


def without_excluded(
    images: list[CataloguedImage], register: Register, excluded: set[str], key: bytes
) -> list[CataloguedImage]:
    """Return the images of the patients who are not `excluded`. Refuse an excluded image under another id."""
    if not register.patients:
        return images
    ids = {image.patient for image in images if image.patient}
    gone = {patient for patient in ids if pseudonym(key, patient) in excluded}
    kept, barred = [image for image in images if image.patient not in gone], register.image_hashes
    back = [image for image in kept if patients.is_among(image, barred, key)]
    if back:
        raise UserError(
            f"{len(back):,} of these images, such as {Path(back[0].path).name}, are those of an excluded patient, "
            "under another id or none. Exclude that id too, or leave the images out."
        )
    if gone:
        log.info("The dataset still has %d images of excluded patients. They are left out.", len(images) - len(kept))
    if any(image.patient is None for image in kept):
        log.warning("The dataset has no patient ids, so no exclusion reaches it.")
    return kept


def shared_images(images: Sequence[CataloguedImage], unit: str) -> list[IdWarning]:
    """Return a warning for each image under several ids or exams. Blank images do not count: many scans have one."""
    filled = [image for image in images if not image.is_blank]
    counts = Counter(image.pixels for image in filled)
    if len(counts) == len(filled):
        return []
    warnings = images_in_common(
        (image.pixels, image.patient, Path(image.path))
        for image in filled
        if image.patient and counts[image.pixels] > 1
    )
    if unit == "exam":
        exams = zip(images, identities(images, "exam"), strict=True)
        warnings += images_in_common(
            ((image.pixels, exam, Path(image.path)) for image, exam in exams if not (image.is_blank or image.patient)),
            are_ids=False,
        )
    return warnings


def split_persons(
    indexes: Mapping[str, patients.PatientIndex],
    apart: Mapping[str, Set[str]],
    versions: Mapping[str, int],
    ids: Mapping[str, str | None],
) -> list[IdWarning]:
    """Return a warning for the ids of a version whose images show one person. `ids` has known ids by pseudonym."""
    warnings = []
    for name, keys in ids_of_one_person(indexes, apart, versions):
        known = [repr(ids[key]) for key in keys if key in ids]
        whose = f"the ids {', '.join(known[:3])}" if known else "some ids"
        words = f"{whose} of {name} ({len(keys):,} in all) have images that are or were under one id; give them one"
        warnings.append(IdWarning("one_person", tuple(keys), words))
    return warnings


def warn_of_copies(images: Sequence[CataloguedImage], unit: str) -> None:
    """Log a warning if identical images would each have a budget of their own."""
    if unit == "patient":
        return
    first: dict[str, str] = {}
    copies = [
        (first[image.pixels], image.path)
        for image in images
        if not image.is_blank and first.setdefault(image.pixels, image.path) != image.path
    ]
    if copies:
        names = " = ".join(Path(path).name for path in copies[0])
        log.warning("Identical images count apart, which protects them less: %s (%d copies).", names, len(copies))


def new_warnings(
    warnings: Sequence[IdWarning], accepted: Set[str], key: bytes, overruling: Overruling, listing: Listing
) -> list[IdWarning]:
    """Return the warnings that the operator has not overruled before, or raise if they give no reason now."""
    refuse_listed_ids(overruling.reasons, listing)
    new = [warning for warning in warnings if warning_hash(key, warning) not in accepted]
    if new and overruling.ids is None:
        raise refusal(new, listing.source)
    return new


def refuse_listed_ids(texts: Sequence[str], listing: Listing) -> None:
    """Raise UserError if a text for the ledger has an id of the dataset. A reason may speak of a placeholder."""
    if not any(texts):
        return
    written = {str(row.patient) for row in listing.identified}
    ids = {normalised(patient) for patient in written if not is_placeholder(patient)}
    for text in texts:
        refuse_id(text, lambda phrase: normalised(phrase) in ids)


def acceptance(
    name: str, overruling: Overruling, warnings: Sequence[IdWarning], new: Sequence[IdWarning]
) -> list[IdsAccepted]:
    """Return the ledger's entry for overruling the `new` warnings, if any. Refuse a reason that names an id."""
    of_ids = [warning for warning in warnings if warning.kind != "unused"]
    suspect_ids = {normalised(patient) for warning in of_ids for patient in warning.ids if not is_placeholder(patient)}
    for reason in overruling.reasons:
        refuse_id(reason, lambda phrase: normalised(phrase) in suspect_ids, with_small_numbers=True)
    values = {"dataset": name, "doubts": dict(Counter(warning.kind for warning in new)), "reason": overruling.ids}
    return [IdsAccepted.checked(values, "--accept-ids")] if new else []


def other_numberings(name: str, overruling: Overruling, datasets: Mapping[str, Dataset]) -> list[OtherNumbering]:
    """Return the ledger's entries for the datasets that the operator says are numbered in another way."""
    for other in overruling.numberings:
        if other == name or other not in datasets:
            raise UserError(f"--other-numbering needs the name of another dataset of this node (found {other!r}).")
    return [
        OtherNumbering.checked({"dataset": name, "other": other, "reason": reason}, "The numbering")
        for other, reason in overruling.numberings.items()
    ]


def warning_hash(key: bytes, warning: IdWarning) -> str:
    """Return the keyed hash under which the index remembers that a warning was overruled."""
    return keyed_hash(key, "doubt", ascii((warning.kind, warning.ids)))
