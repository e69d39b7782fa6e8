"""The commands that run studies on one machine: `demo`, `simulate`, `compare`, `audit` and `trial`."""

import json
import shlex
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import typer

import dopafed
from dopafed.commands import options
from dopafed.commands.options import text_option
from dopafed_common.errors import UserError
from dopafed_common.places import home_folder

trial_app = options.command_group("A deployment for trying out, in which no person approves the study.")

_AUDITED_HOSPITALS, _CANARIES, _MODELS = 5, 40_000, 32


class SimulateCommand(options.Command):
    """The command `simulate`, whose flags are too many for one list."""

    sections: ClassVar[Mapping[str, str]] = {
        "The run": "",
        "Privacy": "--epsilon --delta --colluders --unit",
        "Hospitals": "--hospitals --partition --adapt",
        "The model": "--model --image-size --tune --checkpoint --start-from",
        "Classes and findings": "--balance --ordered --multi-label",
        "Other tasks": options.TASK_FLAGS,
        "Exams, volumes and slides": "--per --channels --channel-alias --microns-per-pixel --pooling",
        "Clinical columns": "--inputs --columns --column-alias --column-unit",
        "DICOM": "--modality --body-part --series --series-alias --ct-window",
        "Distillation": "--distill --student",
        "Surveys and validation": "--survey --validate --by",
        "Reading the labels": options.LABEL_FLAGS,
        "Finding the patients": "--patient-column --patient-pattern --patient-field --accept-ids",
    }


def demo(out: Annotated[Path | None, text_option("DIR", "The run folder to make. Default: runs/demo.")] = None) -> None:
    """Train and distil on generated cell images, with no download."""
    from dopafed_common.display import showing

    typer.echo("The demo's images are synthetic. Its scores say nothing about real patients.", err=True)
    with showing("Running the demo"), tempfile.TemporaryDirectory() as scratch:
        from dopafed.simulation.demo import HOSPITALS, free_folder, write_demo_study, write_new_cells

        out = out or free_folder()
        data, study = write_demo_study(Path(scratch))
        result = dopafed.simulate(data, out, study=study, hospitals=HOSPITALS)
        cells = write_new_cells(out)
    typer.echo(result.words)
    typer.echo(f"Try it on new synthetic cells: {shlex.join(['dopafed', 'predict', str(out), str(cells)])}")


@options.with_reading
@options.with_task
def simulate(
    data: options.Data,
    out: options.NewRun,
    study: options.StudyFile = None,
    hospitals: options.Hospitals = None,
    epsilon: Annotated[float | None, typer.Option(help="The privacy budget. Default: 3.")] = None,
    delta: options.Delta = None,
    colluders: options.Colluders = None,
    unit: options.UnitOption = None,
    model: options.Model = None,
    image_size: options.ImageSize = None,
    checkpoint: options.Checkpoint = None,
    tune: options.TuneOption = None,
    start_from: Annotated[Path | None, text_option("RUN_DIR", "Begin from an earlier study's model.")] = None,
    partition: options.Partition = "iid",
    distill: Annotated[
        bool, typer.Option("--distill", help="Spend the budget on teachers' votes, which train a student.")
    ] = False,
    student: options.Student = None,
    seed: Annotated[
        int | None, typer.Option(help="Fix the splits and the first weights, but never the noise. Default: 0.")
    ] = None,
    device: options.DeviceOption = "cpu",
    balance: Annotated[
        Literal["weights", "thresholds"] | None,
        typer.Option(help="Find more of the rare classes, by weighting the loss or by moving the thresholds."),
    ] = None,
    ordered: Annotated[
        str | None, text_option("A,B,...", "The classes as grades in their order, which adds kappa.")
    ] = None,
    multi_label: options.MultiLabel = None,
    ct_window: options.CtWindowOption = None,
    per: options.PerOption = None,
    modality: options.Modality = None,
    body_part: options.BodyPart = None,
    series: options.Description = None,
    channels: options.ChannelsOption = None,
    inputs: options.InputsOption = None,
    microns_per_pixel: Annotated[
        float | None, typer.Option(help="The resolution of a slide's tiles. Default: 0.5.")
    ] = None,
    pooling: Annotated[
        Literal["mean", "softmax"] | None,
        typer.Option(help="How an example's instances are joined."),
    ] = None,
    survey: Annotated[
        str | None,
        text_option("COLUMN,...", "Count patients by label and by these columns, and train nothing."),
    ] = None,
    validate: Annotated[
        Path | None, text_option("RUN_DIR", "Score a finished model at the hospitals, and train nothing.")
    ] = None,
    by: options.By = None,
    accept_ids: options.AcceptIds = None,
    adapt: Annotated[
        bool, typer.Option(help="Score each hospital alone and with the study, to see whether joining paid.")
    ] = True,
    *,
    declared: options.TaskFlags,
    reading: options.ReadingFlags,
) -> None:
    """Run a study on this machine, with a real server and hospital processes that share one dataset."""
    columns = None if survey is None else [name for name in options.parsed_names(survey) if name]
    result = dopafed.simulate(
        data,
        out,
        study=study,
        hospitals=hospitals,
        epsilon=epsilon,
        delta=delta,
        colluders=colluders,
        unit=unit,
        model=model,
        image_size=image_size,
        checkpoint=checkpoint,
        tune=tune,
        start_from=start_from,
        partition=partition,
        distill=distill,
        student=student,
        seed=seed,
        device=device,
        balance=balance,
        ordered=None if ordered is None else options.parsed_names(ordered),
        multi_label=multi_label,
        ct_window=options.parsed_window(ct_window),
        per=per,
        series=options.parsed_series(modality, body_part, series),
        channels=None if channels is None else options.parsed_names(channels),
        inputs=None if inputs is None else options.parsed_names(inputs),
        microns_per_pixel=microns_per_pixel,
        pooling=pooling,
        survey=columns,
        validate=validate,
        by=by,
        accept_ids=accept_ids,
        reading=reading,
        **declared,
        adapt=adapt,
    )
    typer.echo(result.words)


@options.with_reading
@options.with_task
def compare(
    data: options.Data,
    out: Annotated[Path, text_option("DIR", "The folder for the table and the chart.")] = Path("comparison"),
    epsilon: Annotated[str, text_option("A,B,...", "The budgets to try.")] = "0.5,1,3,8",
    runs: Annotated[int, typer.Option(min=1, help="How often each method is run at each budget.")] = 5,
    tuning: Annotated[bool, typer.Option(help="Choose each method's settings on a part of the training data.")] = True,
    local_steps: Annotated[
        int | None,
        typer.Option(min=1, help="A hospital's steps between two averages. Default: 5, and for parallel DP also 1."),
    ] = None,
    backbones: Annotated[str | None, text_option("A,B,...", "Rank these backbones, in place of the methods.")] = None,
    study: options.StudyFile = None,
    hospitals: options.Hospitals = None,
    delta: options.Delta = None,
    colluders: options.Colluders = None,
    unit: options.UnitOption = None,
    model: options.Model = None,
    image_size: options.ImageSize = None,
    checkpoint: options.Checkpoint = None,
    tune: options.TuneOption = None,
    per: options.PerOption = None,
    inputs: options.InputsOption = None,
    partition: options.Partition = "iid",
    seed: Annotated[int | None, typer.Option(help="Fix everything, the simulated noise too. Default: 0.")] = None,
    device: options.DeviceOption = "cpu",
    *,
    declared: options.TaskFlags,
    reading: options.ReadingFlags,
) -> None:
    """See what federation and privacy cost on your data, beside five baselines. Its results are not private."""
    try:
        epsilons = list(map(float, epsilon.split(",")))
    except ValueError:
        raise UserError(f"--epsilon should be numbers with commas between, such as 1,3 (found {epsilon!r}).") from None
    if backbones is not None and (model or local_steps):
        raise UserError(
            "--backbones tries each backbone with dopafed's own method. Leave out --model and --local-steps."
        )
    ranked = [] if backbones is None else options.parsed_names(backbones)
    changes = {
        "privacy.delta": delta,
        "privacy.colluders": colluders,
        "privacy.unit": unit,
        "model.name": model,
        "model.image_size": image_size,
        "model.checkpoint": str(checkpoint) if checkpoint else None,
        "model.tune": tune,
        "model.per": per,
        "model.inputs": None if inputs is None else options.parsed_names(inputs),
        "training.seed": seed,
        **declared,
    }
    found = dopafed.compare(
        data,
        out,
        epsilons=epsilons,
        runs=runs,
        tuning=tuning,
        local_steps=local_steps,
        backbones=ranked,
        study=study,
        hospitals=hospitals,
        partition=partition,
        settings=changes,
        reading=reading,
        device=device,
    )

    from dopafed.simulation.comparison.request import FILES, RANKING_FILES

    typer.echo(found.words)
    files = ", ".join(RANKING_FILES if ranked else FILES)
    typer.echo(f"Wrote {files} in {out}. No ε covers them: they come from all the data, many times.", err=True)


@options.with_reading
def audit(
    epsilon: Annotated[float | None, typer.Option(help="The budget whose claim is checked. Default: 3.")] = None,
    delta: options.Delta = None,
    hospitals: Annotated[
        int | None, typer.Option(min=2, max=100, help="How many hospitals. Default: 5, or 10 with --membership.")
    ] = None,
    colluders: options.Colluders = None,
    hospitals_per_patient: Annotated[
        int | None, typer.Option(help="How many hospitals each canary is at. Default: 1.")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, max=300, help="How many rounds of training. Default for canaries: 20.")
    ] = None,
    sampling_rate: Annotated[
        float | None, typer.Option(help="The share of the patients in each round. Default for canaries: 1.")
    ] = None,
    canaries: Annotated[
        int | None, typer.Option(min=1, max=200_000, help="The fewest canaries to plant. Default: 40,000.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    membership: Annotated[
        Path | None, text_option("DATA", "Attack models that are trained on this data, in place of canaries.")
    ] = None,
    models: Annotated[
        int | None, typer.Option(min=8, help="With --membership: how many models of each kind. Default: 32.")
    ] = None,
    study: Annotated[Path | None, text_option("FILE", "With --membership: a study file.")] = None,
    device: options.DeviceOption = "cpu",
    *,
    reading: options.ReadingFlags,
) -> None:
    """Attack the hospitals' own release code, and print a lower bound on epsilon beside the claim.

    It exits with status 1 if the bound refutes the claim.
    """
    from dopafed_common.display import showing

    changes = {
        "privacy.epsilon": epsilon,
        "privacy.delta": delta,
        "privacy.colluders": colluders,
        "privacy.hospitals_per_patient": hospitals_per_patient,
        "training.rounds": rounds,
        "training.sampling_rate": sampling_rate,
        "evaluation.share": 0.0,
    }
    if membership and canaries:
        raise UserError("--canaries is not for --membership. Leave out one of them.")
    if not membership and (models or study):
        raise UserError("--models and --study are for --membership. For canaries, give the study's settings as flags.")
    with showing("Auditing") as progress:
        if membership:
            from dopafed.simulation.audit.membership import audit_membership

            found = audit_membership(
                membership, study, hospitals, changes, reading, models or _MODELS, device, progress
            )
        else:
            from dopafed.simulation.audit.attack import audit_canaries

            found = audit_canaries(hospitals or _AUDITED_HOSPITALS, changes, canaries or _CANARIES, progress)
    if membership:
        typer.echo("No ε covers these figures: they come from all the data, many times.", err=True)
    typer.echo(json.dumps(found, indent=2, ensure_ascii=False) if as_json else found.words)
    if found.get("refuted"):
        raise typer.Exit(1)


@trial_app.command()
def setup(
    server: Annotated[Path, typer.Argument(help="The server's home.")],
    hospitals: Annotated[list[Path], typer.Argument(help="Each hospital's home, whose name it takes.")],
    address: Annotated[str, text_option("HOST:PORT", "Where the hospitals reach the server.")],
    data: Annotated[
        Path | None,
        typer.Option(envvar="DOPAFED_TRIAL_DATA", help="The dataset to share out. Default: generated cells."),
    ] = None,
    model: Annotated[str | None, typer.Option(envvar="DOPAFED_TRIAL_MODEL", help="The model, as for simulate.")] = None,
    accept_ids: options.AcceptIds = None,
) -> None:
    """Make a server and a study, and give each hospital an invitation and a share of the data."""
    from dopafed_common.display import showing

    with showing("Setting up the trial"):
        from dopafed.simulation.trial import set_up

        set_up(server, hospitals, address, data, model, accept_ids)


@trial_app.command()
def hospital(home: options.Home = None) -> None:
    """Join, add the share, approve the study, and stop when it is finished."""
    from dopafed.simulation.trial import take_part
    from dopafed_common.display import showing

    with showing(with_times=True) as progress:
        typer.echo(take_part(home_folder(home), progress))
