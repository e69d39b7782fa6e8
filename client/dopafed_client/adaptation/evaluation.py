"""`evaluate`: exact scores on labelled images at hand. They are not private, and nothing is sent or kept."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dopafed_client.adaptation.patients import is_unchanged, node_of, was_approved
from dopafed_client.catalogue.past_studies import examples_of
from dopafed_common.data.categories import group_names
from dopafed_common.data.inspection import FIX_FILES
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Source
from dopafed_common.display import Progress, Shown, showing, silent
from dopafed_common.errors import UserError, listed
from dopafed_common.inference.prediction import load_model
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.folder import STUDY, is_ordered, read_origin, read_study
from dopafed_common.reports.scores import in_lines
from dopafed_common.tasks.exact_report import Who, reported, who_of
from dopafed_common.tasks.readings import Asked
from dopafed_common.tasks.task import Outcomes

_AT_ONCE = 16


def evaluate(
    run_dir: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    *,
    student: bool = False,
    split: str | None = None,
    by: str | None = None,
    specificity: float | None = None,
    sensitivity: float | None = None,
    prevalence: float | None = None,
    reading: Mapping[str, Any] | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> dict[str, Any]:
    """Exact scores, as `evaluate --json` prints them. They have no noise, so no ε covers them.

    Without `data`, a run folder in a node's home is scored on the patients whom its study held out there. `split` may
    be "all". By default it is the test split, if the data has splits.
    """
    run, how = Path(run_dir), ReadOptions.checked(dict(reading or {}), "The reading of the data")
    levels = {"specificity": specificity, "sensitivity": sensitivity, "prevalence": prevalence}
    asked = Asked.checked({key: level for key, level in levels.items() if level is not None}, "The command")
    model = load_model(run, student=student, device=device)
    scored = _held_out(run, by) if data is None else _of_data(run, model, Path(data), how, split, by)
    with showing() if progress else nullcontext(silent) as show:
        outcomes = _outcomes(model, scored.sources, show)
    plain = model.score(outcomes, scored.targets, scored.source, is_ordered(run))
    scores = reported(model.task, plain, outcomes, scored.targets, model.classes, scored.who, asked)
    lines = in_lines(f"Scores on {scores.images:,} {model.spec.per}s: {scores.source}", scores)
    return Evaluated(json.loads(scores.model_dump_json()), "\n".join(lines), model.warning, scored.is_unseen)


class Evaluated(Shown):
    def __init__(self, scores: Mapping[str, Any], words: str, warning: str | None, is_unseen: bool) -> None:
        self.table, self.cautions = words, [warning] if warning else []
        self.cautions.append("These scores have no noise, so ε does not cover them if you pass them on.")
        self.cautions += ["They are too high if the model was trained on some of these images."] * (not is_unseen)
        super().__init__(scores, words="\n".join([words, *self.cautions]))


class _Scored(NamedTuple):
    sources: list[Source]
    targets: list[Any]
    who: Who
    source: str
    is_unseen: bool


def _of_data(
    run: Path, model: Classifier, data: Path, reading: ReadOptions, split: str | None, by: str | None
) -> _Scored:
    task, classes, scope = model.task, model.classes, model.spec.scope
    listing = task.listing(data, model.spec.input.per.for_scoring(reading.offering([by] if by else [])), classes, scope)
    split = split or ("test" if listing.has_splits else "all")
    records = [record for record in listing.records if record.split != "public" and split in ("all", record.split)]
    if not records:
        raise UserError(f"{listing.source} has no labelled images in the split {split!r}. Choose one with --split.")
    declared = read_study(run).terms.columns if (run / STUDY).exists() else {}
    who = who_of(task, listing, records, reading, classes, scope, by, declared)
    source = f"all labelled {model.spec.per}s" if split == "all" else f"the split {split!r}"
    return _Scored(
        [one.path for one in records], task.targets(records, classes, listing.source), who, source, split == "test"
    )


def _held_out(run: Path, by: str | None) -> _Scored:
    study, node = read_study(run, read_origin(run).digest), node_of(run)
    if node is None or not was_approved(node, study):
        raise UserError(f"{run} is not a study that was approved in a node's home. Give the DATA to score after it.")
    with closing(node.ledger()) as ledger:
        approved = examples_of(node, ledger, study)
    terms, groups = study.terms, {}
    trained = {file.patient for file in approved if not file.held_out} - {None}
    files = [file for file in approved if file.held_out and file.patient not in trained]
    if not files:
        raise UserError("The study held out nobody here. Give DATA with other patients.")
    if by and by not in terms.columns:
        raise UserError(f"The study has no column {by!r}. Give DATA that has it.")
    for number, name in enumerate(group_names(terms.columns[by]) if by else ()):
        groups[name] = [
            place for place, file in enumerate(files) if file.groups[list(terms.columns).index(by or "")] == number
        ]
    changed = [file.path for file in files if not is_unchanged(file.source, file.sha256)]
    if changed:
        raise listed("These files have gone or changed since the dataset was read:", changed)
    who = Who([file.patient for file in files], by, groups)
    source = "those whom the study held out here"
    return _Scored([one.source for one in files], [one.target for one in files], who, source, not terms.validation)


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
