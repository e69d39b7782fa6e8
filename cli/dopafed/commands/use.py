"""The commands that use a finished run."""

import sys
import time
from enum import StrEnum
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import typer

from dopafed.commands.options import Device, DeviceOption
from dopafed.commands.reading import ReadingFlags, with_reading
from dopafed_common.errors import UserError

RunDir = Annotated[Path, typer.Argument(help="A finished run's folder.")]
By = Annotated[str | None, typer.Option(metavar="COLUMN", help="Also score each group of this column.")]
AsStudent = Annotated[bool, typer.Option("--student", help="Use the distilled student, not the model.")]


class Split(StrEnum):
    train = "train"
    val = "val"
    test = "test"
    all = "all"


@with_reading
def adapt(
    run_dir: RunDir,
    data: Annotated[
        Path | None, typer.Argument(help="The hospital's labelled images. Default, on a node: those of the study.")
    ] = None,
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder to make.")],
    student: AsStudent = False,
    alone: Annotated[bool, typer.Option("--alone", help="Save the model that owes nothing to the study.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
    device: DeviceOption = Device.cpu,
    reading: ReadingFlags,
) -> None:
    """Make this hospital's own model from the shared one. It costs no epsilon, is not private, and is not sent."""
    from dopafed_client.adaptation import run
    from dopafed_common.reports.folder import ADAPTATION, REPORT, SUMMARY

    found = run.adapt(run_dir, data, out=out, student=student, alone=alone, reading=reading, device=device.value)
    typer.echo((out / (ADAPTATION if json else SUMMARY)).read_text(encoding="utf-8"), nl=False)
    typer.echo(f"{found['warning']} " * json + f"The model, {ADAPTATION} and {REPORT} are in {out}", err=True)


@with_reading
def predict(
    run_dir: RunDir,
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Images or folders, or for exams a label file.")
    ],
    student: AsStudent = False,
    attention: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw where the student looks in each image. Implies --student.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the masks of a model that outlines. Default: predicted-masks."),
    ] = None,
    always_answer: Annotated[
        bool, typer.Option("--always-answer", help="Answer even for inputs that get a warning.")
    ] = False,
    device: DeviceOption = Device.cpu,
    *,
    reading: ReadingFlags,
) -> None:
    """Classify, measure or outline images or exams, and print CSV."""
    from dopafed_common.data.reading import Reading
    from dopafed_common.inference.prediction import load_model, write_predictions

    model = load_model(run_dir, student=student or attention is not None, device=device.value)
    _warn(model.warning)
    _warn(model.decision and f"This model's decision: {model.decision}.")
    _warn(None if model.domain.appearance else model.domain.words)
    how = Reading.checked(reading, "The command")
    if model.spec.outlines:
        from dopafed_common.inference.segmenting import write_outlines

        warned = write_outlines(model, paths, sys.stdout, out or Path("predicted-masks"), how, always_answer)
    elif out:
        raise UserError("--out is for the masks of a model that outlines. This model's answers go to standard output.")
    else:
        warned = write_predictions(model, paths, sys.stdout, attention, how, always_answer)
    if warned:
        outcome = "Do not rely on their answers" if always_answer else "They got no answer"
        _warn(f"Inputs that the model is not for: {warned:,}. {outcome}; the column `warning` says why.")


@with_reading
def evaluate(
    run_dir: RunDir,
    data: Annotated[
        Path | None, typer.Argument(help="Labelled images. Default, on a node: those that the study held out.")
    ] = None,
    student: AsStudent = False,
    split: Annotated[Split | None, typer.Option(help="Default: test if the data has splits, else all.")] = None,
    by: By = None,
    specificity: Annotated[float | None, typer.Option(help="Read the sensitivity at this. Default: 0.9.")] = None,
    sensitivity: Annotated[float | None, typer.Option(help="Read the specificity at this. Default: 0.9.")] = None,
    prevalence: Annotated[float | None, typer.Option(help="For predictive values. Default: the data's own.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
    device: DeviceOption = Device.cpu,
    *,
    reading: ReadingFlags,
) -> None:
    """Score a model on labelled images here. Nothing is sent."""
    from dopafed_client.adaptation import evaluation

    levels: dict[str, Any] = {"specificity": specificity, "sensitivity": sensitivity, "prevalence": prevalence}
    found: Any = evaluation.evaluate(
        run_dir,
        data,
        student=student,
        split=split and split.value,
        by=by,
        reading=reading,
        device=device.value,
        **levels,
    )
    typer.echo(dumps(found, ensure_ascii=False) if json else found.table)
    typer.echo("\n".join(found.cautions), err=True)


def calibrate(
    run_dir: RunDir,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder to make.")],
    of: Annotated[
        str | None, typer.Option("--class", metavar="NAME", help="The class to find. Default, with findings: each.")
    ] = None,
    specificity: Annotated[float | None, typer.Option(help="Set the threshold for this specificity.")] = None,
    sensitivity: Annotated[float | None, typer.Option(help="Or for this sensitivity.")] = None,
    threshold: Annotated[float | None, typer.Option(help="Or at this probability.")] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Recalibrate the probabilities.")] = False,
) -> None:
    """Save a model with a chosen threshold, or recalibrated, from the counts that its study released."""
    from dopafed_common.inference import calibration

    levels: dict[str, Any] = {"specificity": specificity, "sensitivity": sensitivity, "threshold": threshold}
    found = calibration.calibrate(run_dir, out, of=of, probabilities=probabilities, **levels)
    typer.echo(f"Saved in {out}: {found['decision']}. predict, evaluate, serve and export now use that.")


def export(
    run_dir: RunDir,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: model.onnx or student.onnx in the run folder.")
    ] = None,
    student: AsStudent = False,
) -> None:
    """Write the model as ONNX, with its preprocessing described beside it."""
    from dopafed_common.inference import export as onnx

    out, difference, warning = onnx.export_run(run_dir, out, student)
    _warn(warning)
    typer.echo(f"Wrote {out}. {onnx.notes_path(out).name} beside it says how to prepare images.")
    typer.echo(f"On trial images, onnxruntime's probabilities differ from dopafed's by at most {difference:.1g}.")


def serve(
    run_dir: RunDir,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="The page has no login.")] = "127.0.0.1:8000",
    max_upload: Annotated[float, typer.Option(metavar="MB", help="The largest upload.")] = 100,
    student: AsStudent = False,
    device: DeviceOption = Device.cpu,
) -> None:
    """Classify, measure or segment uploads, on a local page and at POST /predict."""
    if not 0 < max_upload <= 1000:
        raise UserError("--max-upload should be above 0 and at most 1000 MB.")

    from dopafed.web.classifying import classifying_app
    from dopafed.web.live import page_of
    from dopafed_common.display import showing
    from dopafed_common.hosting import hosting
    from dopafed_common.inference.prediction import load_model
    from dopafed_common.reports.folder import read_origin

    model, result = load_model(run_dir, student=student, device=device.value), read_origin(run_dir)
    _warn(model.warning)
    with showing(), hosting(classifying_app(model, result, page_of(run_dir), int(max_upload * 1e6)), listen) as url:
        typer.echo(f"Serving {result.study} at {url}\nThis is not a medical device. Stop with Ctrl-C.")
        while True:
            time.sleep(3600)


def report(
    run_dir: RunDir,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: report.html in the run folder.")] = None,
    files: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the tables, figures, methods and model card there instead."),
    ] = None,
) -> None:
    """Write a run's report again, or its parts for a paper."""
    from dopafed_common.reports.folder import ADAPTATION, REPORT, report_of, write_for_a_paper
    from dopafed_common.storage import write_whole

    if files:
        return typer.echo(f"Wrote {', '.join(write_for_a_paper(run_dir, files))} in {files}")
    page = report_of(run_dir)
    if out and out.exists():
        raise UserError(f"{out} already exists. Choose another --out.")
    write_whole(out or run_dir / REPORT, page.encode(), private=(run_dir / ADAPTATION).exists())
    typer.echo(f"Wrote {out or run_dir / REPORT}")


def _warn(warning: str | None) -> None:
    if warning:
        typer.echo(warning, err=True)
