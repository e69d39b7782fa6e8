"""`evaluate`: exact scores on labelled images at hand. They are not private, and nothing is sent or kept."""

from pathlib import Path

import numpy as np

from dopafed_common.data.inspection import MEND
from dopafed_common.data.reading import Reading
from dopafed_common.errors import UserError, listed
from dopafed_common.models.classifier import Classifier
from dopafed_common.progress import Progress
from dopafed_common.tasks.figures import AnyScores

_AT_ONCE = 16


def evaluate(
    model: Classifier, data: Path, reading: Reading, split: str | None, ordered: bool, progress: Progress
) -> AnyScores:
    """`split` may be "all". By default it is the test split if the data has splits."""
    listing = model.task.listing(data, model.spec.input.per.for_scoring(reading), model.classes, model.spec.scope)
    split = split or ("test" if listing.has_splits else "all")
    records = [record for record in listing.records if record.split != "public" and split in ("all", record.split)]
    if not records:
        raise UserError(f"{listing.source} has no labelled images in the split {split!r}. Choose one with --split.")
    targets, rows, problems = model.task.targets(records, model.classes, listing.source), [], list[str]()
    for start in range(0, len(records), _AT_ONCE):
        sources = [record.path for record in records[start : start + _AT_ONCE]]
        inputs = model.reader.read(sources, skip=lambda _, error: problems.append(str(error)))
        if not problems:
            rows.append(model.outcomes(inputs))
        progress("Scoring", start + len(sources), len(records))
    if problems:  # Scores without them would look better or worse than they are.
        raise listed(MEND, problems)
    source = f"all labelled {model.spec.per}s" if split == "all" else f"the split {split!r}"
    return model.score(np.concatenate(rows), targets, source, ordered)
