"""`evaluate`: exact scores on labelled examples at hand. They are not private, and nothing is sent or kept."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dopafed_common.data.inspection import FIX_FILES
from dopafed_common.data.listing import require_no_problems
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Source
from dopafed_common.display import Progress, Shown
from dopafed_common.errors import UserError, listed
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.folder import STUDY, read_study
from dopafed_common.reports.scores import in_lines
from dopafed_common.tasks.exact_scoring import Subjects, complete_scores, subjects_of
from dopafed_common.tasks.scores import Levels
from dopafed_common.tasks.task import Outcomes

_AT_ONCE = 16


class LabelledExamples(NamedTuple):
    """The examples that a model is scored on."""

    sources: list[Source]
    targets: list[Any]
    subjects: Subjects
    words: str
    """Which examples they are."""
    is_unseen: bool
    """Whether the model is known not to have been trained on them."""


class Evaluated(Shown):
    """The scores as JSON has them, with a `table` of them in words and the `cautions` that belong beside it."""

    def __init__(self, scores: Mapping[str, Any], words: str, warning: str | None, is_unseen: bool) -> None:
        self.table = words
        self.cautions = [warning] if warning else []
        self.cautions.append("These scores have no noise, so ε does not cover them if you pass them on.")
        if not is_unseen:
            self.cautions.append("They are too high if the model was trained on some of these images.")
        super().__init__(scores, words="\n".join([words, *self.cautions]))


def examples_in(
    data: Path, reading: ReadOptions, run: Path, model: Classifier, split: str | None, by: str | None
) -> LabelledExamples:
    """Return one split of a dataset, or "all" of it, in the groups of the column `by`. The default is a test split."""
    labels, classes, scope = model.task.labels, model.classes, model.spec.scope
    for_scoring = model.spec.input.per.for_scoring(reading.offering([by] if by else []))
    listing = require_no_problems(labels.list_examples(data, for_scoring, classes, scope))
    split = split or ("test" if listing.has_splits else "all")
    records = [record for record in listing.records if record.split != "public" and split in ("all", record.split)]
    if not records:
        raise UserError(f"{listing.source} has no labelled images in the split {split!r}. Choose one with --split.")
    declared = read_study(run).terms.columns if (run / STUDY).exists() else {}
    return LabelledExamples(
        sources=[record.path for record in records],
        targets=labels.targets(records, classes, listing.source),
        subjects=subjects_of(model.task, listing, records, reading, classes, scope, by, declared),
        words=f"all labelled {model.spec.per}s" if split == "all" else f"the split {split!r}",
        is_unseen=split == "test",
    )


def evaluate_model(
    model: Classifier, examples: LabelledExamples, levels: Levels, ordered: bool, progress: Progress
) -> Evaluated:
    """Score a model on these examples, or name every one that cannot be read."""
    outcomes = _outcomes(model, examples.sources, progress)
    plain = model.score(outcomes, examples.targets, examples.words, ordered)
    scores = complete_scores(model.task, plain, outcomes, examples.targets, model.classes, examples.subjects, levels)
    lines = in_lines(f"Scores on {scores.images:,} {model.spec.per}s: {scores.source}", scores)
    return Evaluated(json.loads(scores.model_dump_json()), "\n".join(lines), model.warning, examples.is_unseen)


def _outcomes(model: Classifier, sources: Sequence[Source], progress: Progress) -> Outcomes:
    rows, problems = [], list[str]()
    for start in range(0, len(sources), _AT_ONCE):
        some = sources[start : start + _AT_ONCE]
        inputs = model.reader.read(some, skip=lambda _, error: problems.append(str(error)))
        if not problems:
            rows.append(model.outcomes(inputs))
        progress("Scoring", start + len(some), len(sources))
    if problems:  # Scores without them would look better or worse than they are.
        raise listed(FIX_FILES, problems)
    return np.concatenate(rows)
