"""`evaluate`, as a hospital runs it: on a dataset, or on the patients whom a study held out at this node."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from dopafed_client.adaptation.patients import is_unchanged, node_of, was_approved
from dopafed_client.catalogue.past_studies import examples_of
from dopafed_common.data.categories import group_names
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.display import Progress, Shown
from dopafed_common.errors import UserError, listed
from dopafed_common.inference.evaluation import LabelledExamples, evaluate_model, examples_in
from dopafed_common.inference.prediction import load_model
from dopafed_common.reports.folder import is_ordered, read_origin, read_study
from dopafed_common.tasks.exact_scoring import Subjects
from dopafed_common.tasks.scores import Levels


def evaluate_run(
    run: Path,
    data: Path | None,
    reading: ReadOptions,
    student: bool,
    split: str | None,
    by: str | None,
    levels: Mapping[str, float | None],
    device: str,
    progress: Progress,
) -> Shown:
    """Return exact scores on `data`, or on those held out at the node whose home has `run`. No ε covers them."""
    asked = Levels.checked({key: level for key, level in levels.items() if level is not None}, "The command")
    model = load_model(run, student=student, device=device)
    examples = _held_out(run, by) if data is None else examples_in(data, reading, run, model, split, by)
    return evaluate_model(model, examples, asked, is_ordered(run), progress)


def _held_out(run: Path, by: str | None) -> LabelledExamples:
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
    if by:
        column = list(terms.columns).index(by)
        for number, name in enumerate(group_names(terms.columns[by])):
            groups[name] = [place for place, file in enumerate(files) if file.groups[column] == number]
    changed = [file.path for file in files if not is_unchanged(file.source, file.sha256)]
    if changed:
        raise listed("These files have gone or changed since the dataset was read:", changed)
    subjects = Subjects([file.patient for file in files], by, groups)
    source = "those whom the study held out here"
    return LabelledExamples(
        [one.source for one in files], [one.target for one in files], subjects, source, not terms.validation
    )
