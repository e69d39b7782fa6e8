"""The commands that use a finished run."""

import sys
import time
from contextlib import nullcontext
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import dopafed
from dopafed.commands import options
from dopafed.commands.options import text_option
from dopafed_client.consent.typed_values import parsed_aliases
from dopafed_common.errors import UserError

if TYPE_CHECKING:
    from dopafed_common.models.classifier import Classifier

RunDir = Annotated[Path, typer.Argument(help="A finished run's folder.")]
AsStudent = Annotated[bool, typer.Option("--student", help="Use the distilled student, not the model.")]


@options.with_reading
def adapt(
    run_dir: RunDir,
    data: Annotated[
        Path | None, typer.Argument(help="The hospital's labelled images. Default, on a node: those of the study.")
    ] = None,
    *,
    out: options.NewRun,
    student: AsStudent = False,
    alone: Annotated[bool, typer.Option("--alone", help="Save the model that owes nothing to the study.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
    device: options.DeviceOption = "cpu",
    reading: options.ReadingFlags,
) -> None:
    """Make this hospital's own model from the shared one. It costs no epsilon, is not private, and is not sent."""
    found = dopafed.adapt(run_dir, data, out=out, student=student, alone=alone, reading=reading, device=device)

    from dopafed_common.reports.folder import ADAPTATION, REPORT, SUMMARY

    typer.echo((out / (ADAPTATION if json else SUMMARY)).read_text(encoding="utf-8"), nl=False)
    if json:
        _warn(found["warning"])
    typer.echo(f"The model, {ADAPTATION} and {REPORT} are in {out}", err=True)


@options.with_pacs
@options.with_reading
def predict(
    run_dir: RunDir,
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="Images or folders, or a table of exams or of columns."),
    ],
    student: AsStudent = False,
    attention: Annotated[
        Path | None, text_option("DIR", "Draw where the student looks in each image. Implies --student.")
    ] = None,
    out: Annotated[
        Path | None,
        text_option(
            "DIR",
            "The folder for a segmentation model's masks, or for maps of where a model with soft-max pooling looked. "
            "Default: predicted-masks for masks, heat-maps for slides, and otherwise no maps.",
        ),
    ] = None,
    always_answer: Annotated[
        bool, typer.Option("--always-answer", help="Answer even for inputs that get a warning.")
    ] = False,
    series: options.Description = None,
    store: Annotated[
        str | None, text_option("URL", "Send each answer without a warning to this PACS, as a SEG or a report.")
    ] = None,
    device: options.DeviceOption = "cpu",
    *,
    reading: options.ReadingFlags,
    access: dict[str, Any],
) -> None:
    """Classify, measure or segment images or exams, and print CSV."""
    if access and store is None:
        raise UserError(f"--{next(iter(access)).replace('_', '-')} is for a PACS. Give --store too.")
    student = student or attention is not None
    model = _loaded(run_dir, student, device)

    from dopafed.pacs import storing
    from dopafed_common.data.read_options import ReadOptions
    from dopafed_common.inference.prediction import write_predictions

    if model.decision:
        _warn(f"This model's decision: {model.decision}.")
    if model.spec.example.has_images and not model.domain.appearance:
        _warn(model.domain.words)
    how = ReadOptions.checked(reading, "The command")
    with nullcontext() if store is None else storing(store, access, model, run_dir, student) as send:
        warned = write_predictions(model, paths, sys.stdout, attention, how, always_answer, out, series, send)
    if warned:
        outcome = "Do not rely on their answers" if always_answer else "They got no answer"
        _warn(f"Inputs that the model is not for: {warned:,}. {outcome}; the column `warning` says why.")


@options.with_reading
def evaluate(
    run_dir: RunDir,
    data: Annotated[
        Path | None, typer.Argument(help="Labelled images. Default, on a node: those that the study held out.")
    ] = None,
    student: AsStudent = False,
    split: Annotated[
        Literal["train", "val", "test", "all"] | None,
        typer.Option(help="The split to score. Default: test if the data has splits, else all."),
    ] = None,
    by: options.By = None,
    specificity: Annotated[
        float | None, typer.Option(help="Read the sensitivity at this specificity. Default: 0.9.")
    ] = None,
    sensitivity: Annotated[
        float | None, typer.Option(help="Read the specificity at this sensitivity. Default: 0.9.")
    ] = None,
    prevalence: Annotated[
        float | None, typer.Option(help="The prevalence for the predictive values. Default: the data's own.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
    device: options.DeviceOption = "cpu",
    *,
    reading: options.ReadingFlags,
) -> None:
    """Score a model on labelled images here. Nothing is sent."""
    levels: dict[str, Any] = {"specificity": specificity, "sensitivity": sensitivity, "prevalence": prevalence}
    found: Any = dopafed.evaluate(
        run_dir, data, student=student, split=split, by=by, reading=reading, device=device, **levels
    )
    typer.echo(dumps(found, ensure_ascii=False) if json else found.table)
    typer.echo("\n".join(found.cautions), err=True)


def calibrate(
    run_dir: RunDir,
    out: options.NewRun,
    of: Annotated[
        str | None, typer.Option("--class", metavar="NAME", help="The class to find. Default, with findings: each.")
    ] = None,
    specificity: Annotated[float | None, typer.Option(help="Set the threshold for this specificity.")] = None,
    sensitivity: Annotated[float | None, typer.Option(help="Set the threshold for this sensitivity instead.")] = None,
    threshold: Annotated[float | None, typer.Option(help="Set the threshold at this probability instead.")] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Recalibrate the probabilities.")] = False,
) -> None:
    """Save a model with a chosen threshold, or recalibrated, from the counts that its study released."""
    from dopafed_common.display import showing

    levels: dict[str, Any] = {"specificity": specificity, "sensitivity": sensitivity, "threshold": threshold}
    with showing("Calibrating"):
        found = dopafed.calibrate(run_dir, out, of=of, probabilities=probabilities, **levels)
    typer.echo(f"Saved in {out}: {found['decision']}. predict, evaluate, serve and export now use that.")


def export(
    run_dir: RunDir,
    out: Annotated[
        Path | None, text_option("FILE", "The file to write. Default: model.onnx or student.onnx in the run folder.")
    ] = None,
    student: AsStudent = False,
) -> None:
    """Write the model as ONNX, with its preprocessing described beside it."""
    from dopafed_common.display import showing

    with showing("Exporting"):
        from dopafed_common.inference import export as onnx

        out, difference, warning = onnx.export_run(run_dir, out, student)
    _warn(warning)
    typer.echo(f"Wrote {out}. {onnx.notes_path(out).name} beside it says how to prepare images.")
    typer.echo(f"On trial images, onnxruntime's probabilities differ from dopafed's by at most {difference:.1g}.")


def serve(
    run_dir: RunDir,
    listen: Annotated[str, text_option("HOST:PORT", "Where to serve the page, which has no login.")] = "127.0.0.1:8000",
    max_upload: Annotated[float, text_option("MB", "The size of the largest upload that is taken.")] = 100,
    channel_alias: options.ChannelAliases = None,
    student: AsStudent = False,
    device: options.DeviceOption = "cpu",
) -> None:
    """Classify, measure or segment uploads, on a local page and at POST /predict."""
    if not 0 < max_upload <= 1000:
        raise UserError("--max-upload should be above 0 and at most 1000 MB.")
    aliases = parsed_aliases(channel_alias, "--channel-alias")
    model = _loaded(run_dir, student, device)

    from dopafed.web.classifying import classifying_app
    from dopafed.web.live import page_of
    from dopafed_common.display import showing
    from dopafed_common.hosting import hosting
    from dopafed_common.reports.folder import read_origin

    result, limit = read_origin(run_dir), int(max_upload * 1e6)
    with showing(), hosting(classifying_app(model, result, page_of(run_dir), limit, aliases), listen) as url:
        typer.echo(f"Serving {result.study} at {url}\nThis is not a medical device. Stop with Ctrl-C.")
        while True:
            time.sleep(3600)


def report(
    run_dir: RunDir,
    out: Annotated[
        Path | None, text_option("FILE", "The file to write. Default: report.html in the run folder.")
    ] = None,
    files: Annotated[
        Path | None,
        text_option("DIR", "Write the tables, charts, methods and model card in this folder instead."),
    ] = None,
) -> None:
    """Write a run's report again, or its parts for a paper."""
    from dopafed_common.reports.folder import ADAPTATION, REPORT, report_of, write_for_a_paper
    from dopafed_common.storage import write_whole

    if files:
        typer.echo(f"Wrote {', '.join(write_for_a_paper(run_dir, files))} in {files}")
        return
    page = report_of(run_dir)
    if out and out.exists():
        raise UserError(f"{out} already exists. Choose another --out.")
    write_whole(out or run_dir / REPORT, page.encode(), private=(run_dir / ADAPTATION).exists())
    typer.echo(f"Wrote {out or run_dir / REPORT}")


def _loaded(run_dir: Path, student: bool, device: str) -> "Classifier":
    """Open a run's model, and print the warning that it carries if it is not private."""
    from dopafed_common.display import showing

    with showing("Loading the model"):
        model = dopafed.load_model(run_dir, student=student, device=device)
    _warn(model.warning)
    return model


def _warn(warning: str | None) -> None:
    if warning:
        typer.echo(warning, err=True)
