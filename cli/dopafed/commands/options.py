"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import click
import typer

from dopafed_common.models.families import BY_MODEL_NAME, TUNINGS
from dopafed_common.models.student_kinds import ON_PIXELS, ON_TOKENS, STUDENTS


class Unit(StrEnum):
    patient = "patient"
    exam = "exam"
    image = "image"


class Balance(StrEnum):
    weights = "weights"
    thresholds = "thresholds"


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"
    auto = "auto"


Student = Annotated[
    str | None,
    typer.Option(
        click_type=click.Choice(list(STUDENTS)),
        help=f"Implies --distill. Default: {ON_TOKENS}, or {ON_PIXELS} with --model cnn.",
    ),
]
Home = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where state is kept. Default: DOPAFED_HOME, else your user data folder."),
]
DeviceOption = Annotated[Device, typer.Option(help="Where large networks run. auto takes a GPU if there is one.")]
Data = Annotated[Path, typer.Argument(help="Class folders, a label file or its folder, or a MedMNIST .npz file.")]
StudyFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A study file. Flags override it.")]
Hospitals = Annotated[int | None, typer.Option(help="How many hospitals. Default: 10.")]
Delta = Annotated[float | None, typer.Option(help="Default: 1e-5.")]
Colluders = Annotated[
    int | None, typer.Option(help="Hospitals that may side with the server without raising epsilon. Default: 1.")
]
UnitOption = Annotated[Unit | None, typer.Option(help="What is protected. Default: patient, if the data has ids.")]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help=f"{', '.join(BY_MODEL_NAME)}, or a Hugging Face backbone or its folder. Default: DINOv2 small.",
    ),
]
Checkpoint = Annotated[Path | None, typer.Option(metavar="FILE", help="The first weights of squeezenet.")]
TuneOption = Annotated[
    str | None,
    typer.Option(click_type=click.Choice(TUNINGS), help="Train the backbone too. Default: only a head on it."),
]
ImageSize = Annotated[int | None, typer.Option(help="In pixels. Default: 224, 112 for volumes, or 32 for cnn.")]
Partition = Annotated[str, typer.Option(help="iid, dirichlet:A or column:NAME.")]


def command_group(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
