"""`dopafed compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dopafed.commands import options
from dopafed.commands.reading import (
    MeasuredIn,
    PerOption,
    Range,
    ReadingFlags,
    StructuresOption,
    TaskOption,
    parsed_task,
    with_reading,
)
from dopafed_common.errors import UserError


@with_reading
def compare(
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the table and the plot.")] = Path("comparison"),
    epsilon: Annotated[str, typer.Option(metavar="A,B,...", help="The budgets to try.")] = "0.5,1,3,8",
    runs: Annotated[int, typer.Option(min=1, help="Of each method at each budget.")] = 5,
    tuning: Annotated[bool, typer.Option(help="Choose each method's settings on a part of the training data.")] = True,
    local_steps: Annotated[
        int | None, typer.Option(min=1, help="Between two averages. Default: 5, and for parallel DP also 1.")
    ] = None,
    backbones: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Rank these backbones, in place of the methods.")
    ] = None,
    study: options.StudyFile = None,
    hospitals: options.Hospitals = None,
    delta: options.Delta = None,
    colluders: options.Colluders = None,
    unit: options.UnitOption = None,
    model: options.Model = None,
    image_size: options.ImageSize = None,
    checkpoint: options.Checkpoint = None,
    tune: options.TuneOption = None,
    per: PerOption = None,
    task: TaskOption = None,
    bounds: Range = None,
    measured_in: MeasuredIn = None,
    structures: StructuresOption = None,
    partition: options.Partition = "iid",
    seed: Annotated[int | None, typer.Option(help="Fixes everything, the simulated noise too. Default: 0.")] = None,
    device: options.DeviceOption = options.Device.cpu,
    *,
    reading: ReadingFlags,
) -> None:
    """See what federation and privacy cost on your data, beside five baselines. Its results are not private."""
    from dopafed import api as notebook
    from dopafed.simulation.comparison.request import FILES, RANKING_FILES

    try:
        epsilons = sorted(set(map(float, epsilon.split(","))))
    except ValueError:
        raise UserError(f"--epsilon should be numbers with commas between, such as 1,3 (found {epsilon!r}).") from None
    if backbones is not None and (model or local_steps):
        raise UserError(
            "--backbones tries each backbone with dopafed's own method. Leave out --model and --local-steps."
        )
    ranked = [] if backbones is None else [name.strip() for name in backbones.split(",")]
    changes = {
        "privacy.delta": delta,
        "privacy.colluders": colluders,
        "privacy.unit": unit and unit.value,
        "model.name": model,
        "model.image_size": image_size,
        "model.checkpoint": checkpoint and str(checkpoint),
        "model.tune": tune,
        "model.per": per,
        "training.seed": seed,
        **parsed_task(task, bounds, measured_in, structures),
    }
    found: Any = notebook.compare(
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
        device=device.value,
    )
    typer.echo(found.words)
    files = ", ".join(RANKING_FILES if ranked else FILES)
    typer.echo(f"Wrote {files} in {out}. No ε covers them: they come from all the data, many times.", err=True)
