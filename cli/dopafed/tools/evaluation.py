"""`evaluate`: exact scores on labelled images at hand. They are not private, and nothing is sent or kept."""

from pathlib import Path

import numpy as np

from dopafed.tools.prediction import classified
from dopafed_common.data.classes import targets_of
from dopafed_common.data.inspection import MEND
from dopafed_common.data.limits import ImageError
from dopafed_common.data.reading import Reading
from dopafed_common.errors import UserError, listed
from dopafed_common.models.classifier import Classifier
from dopafed_common.progress import Progress
from dopafed_common.tasks.scores import Scores


def evaluate(
    model: Classifier, data: Path, reading: Reading, split: str | None, ordered: bool, progress: Progress
) -> Scores:
    """`split` may be "all". By default it is the test split if the data has splits."""
    listing = model.task.listing(data, model.spec.input.per.for_scoring(reading), model.classes, model.spec.scope)
    split = split or ("test" if listing.has_splits else "all")
    records = [record for record in listing.records if record.split != "public" and split in ("all", record.split)]
    if not records:
        raise UserError(f"{listing.source} has no labelled images in the split {split!r}. Choose one with --split.")
    targets, rows, problems = targets_of(records, model.classes, listing.source), [], []
    for done, (_, found) in enumerate(classified(model, (record.path for record in records)), 1):
        if isinstance(found, ImageError):
            problems.append(str(found))
        else:
            rows.append(found.probabilities)
        progress("Classifying", done, len(records))
    if problems:  # Scores without them would look better or worse than they are.
        raise listed(MEND, problems)
    probabilities, source = (
        np.stack(rows),
        f"all labelled {model.spec.per}s" if split == "all" else f"the split {split!r}",
    )
    return model.score(probabilities, targets, source, ordered)
