"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Unit(StrEnum):
    patient = "patient"
    image = "image"


class Student(StrEnum):
    patch_gat = "patch-gat"
    gat_lite = "gat-lite"
    gat = "gat"
    cnn = "cnn"


class Balance(StrEnum):
    weights = "weights"
    thresholds = "thresholds"


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


Home = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where state is kept. Default: DOPAFED_HOME, else your user data folder."),
]
DeviceOption = Annotated[Device, typer.Option(help="Where the backbone runs.")]
Data = Annotated[Path, typer.Argument(help="Class folders, a label file or its folder, or a MedMNIST .npz file.")]


def command_group(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
