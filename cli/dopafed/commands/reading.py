"""The flags that say how a dataset is read, which several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from dopafed_client.consent.typed_values import parsed_aliases, parsed_columns
from dopafed_common.errors import UserError

ReadingFlags = dict[str, Any]


def _text(metavar: str, words: str) -> Any:
    return Annotated[str | None, typer.Option(metavar=metavar, help=words)]


Aliases = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=CLASS", help="What a label of yours means. NAME=ignore passes over it. Repeatable."),
]
CtWindowOption = Annotated[
    str | None, typer.Option(metavar="CENTRE,WIDTH", help="One window for all DICOM CT images, such as 40,400.")
]
MultiLabel = Annotated[
    bool | None,
    typer.Option("--multi-label/--single-label", help="Whether an image can have several findings. Default: as found."),
]
Columns = Annotated[
    str | None,
    typer.Option(
        metavar="A,B=OURS,...", help="The columns that a study may count or score by, with your header after a =."
    ),
]
ColumnAliases = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN:VALUE=MEANING", help="What a value of yours in such a column means. Repeatable."),
]
SeriesAliases = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=MEANING", help="What a series description or a body part of yours means. Repeatable."),
]
# Importing the table would slow down every command's start. A study's plan checks the name.
PerOption = Annotated[
    str | None, typer.Option(metavar="image|exam|volume", help="What has one label. Default: image, if it can be.")
]
Modality = Annotated[str | None, typer.Option(metavar="NAME", help="Use only DICOM series of this modality.")]
BodyPart = Annotated[str | None, typer.Option(metavar="NAME", help="Use only DICOM series of this body part.")]
Description = Annotated[
    str | None, typer.Option(metavar="PATTERN", help="Use only DICOM series with this description, such as '*lung*'.")
]
TaskOption = Annotated[
    str | None,
    typer.Option(metavar="classification|regression|segmentation", help="What is predicted. Default: classes."),
]
Range = Annotated[
    str | None,
    typer.Option("--range", metavar="LOW,HIGH", help="For regression. A simulation takes it from the data otherwise."),
]
MeasuredIn = Annotated[
    str | None, typer.Option(metavar="UNIT", help="For regression: the number's unit, such as years.")
]
StructuresOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME=VALUE,...", help="For segmentation: each structure, with its value or #colour in the masks."
    ),
]
_FLAGS = {
    "file_column": _text("NAME", "The column that names the images, folders or DICOM exams; or several, as A,B."),
    "label_column": _text("NAME", "The column with the class, the findings, the number or the mask."),
    "finding_columns": _text("A,B,...", "Or a column for each finding."),
    "patient_column": _text("NAME", "The column with the patient; 'none' for no ids, not even DICOM's."),
    "patient_pattern": _text("REGEX", "Or find the patient in the file's name, such as '^([0-9]+)_'."),
    "patient_field": _text("NAME", "Or take the patient from DICOM's PatientID, PatientName or OtherPatientIDs."),
    "exam_column": _text("NAME", "The column that says which images make an exam, or 'none'."),
    "split_column": _text("NAME", "The column with the split, or 'none'."),
    "sheet": _text("NAME", "The sheet of an xlsx file."),
    "decimal": _text("point|comma", "The decimal mark, for numbers such as 1,234 that could be read either way."),
    "columns": Columns,
    "column_alias": ColumnAliases,
    "alias": Aliases,
    "series_alias": SeriesAliases,
}


def with_reading(command: Callable[..., None]) -> Callable[..., None]:
    """Show the flags in place of a command's last parameter, `reading`, which gets those that were given."""

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        given = {name: value for name in _FLAGS if (value := arguments.pop(name)) is not None}
        if "alias" in given:
            given["aliases"] = parsed_aliases(given.pop("alias"))
        if "series_alias" in given:
            given["series_aliases"] = parsed_aliases(given.pop("series_alias"), "--series-alias")
        if "column_alias" in given:
            given["column_aliases"] = parsed_aliases(given.pop("column_alias"), "--column-alias")
        if "columns" in given:
            given["columns"] = parsed_columns(given["columns"])
        if "finding_columns" in given:
            given["finding_columns"] = [name.strip() for name in given["finding_columns"].split(",")]
        command(**arguments, reading=given)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "reading"]
    keyword = inspect.Parameter.KEYWORD_ONLY
    flags = [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in _FLAGS.items()]
    with_flags.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
    with_flags.__annotations__ = command.__annotations__ | _FLAGS
    return with_flags


def parsed_series(modality: str | None, body_part: str | None, description: str | None) -> dict[str, str] | None:
    given = {"modality": modality, "body_part": body_part, "description": description}
    return {key: value.strip() for key, value in given.items() if value is not None} or None


def parsed_window(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        centre, width = map(float, text.replace("−", "-").split(","))
    except ValueError:
        raise UserError(f"--ct-window should be a centre and a width, such as 40,400 (found {text!r}).") from None
    return centre, width


def parsed_task(task: str | None, bounds: str | None, unit: str | None, structures: str | None) -> dict[str, Any]:
    """The keys of a study that these flags set."""
    keys: dict[str, Any] = {"task": task, "measured_in": unit}
    if bounds is not None:
        try:
            low, high = map(float, bounds.replace("−", "-").split(","))
        except ValueError:
            raise UserError(
                f"--range should be the lowest and the highest value, such as 0,100 (found {bounds!r})."
            ) from None
        keys["range"] = [low, high]
    if structures is not None:
        values: dict[str, list[int | str]] = {}
        for name, _, value in (map(str.strip, part.partition("=")) for part in structures.split(",")):
            values.setdefault(name, []).extend([int(value) if value.isdecimal() else value] * bool(value))
        keys |= {"mask_values": values} if any(values.values()) else {"classes": list(values)}
    return {key: value for key, value in keys.items() if value is not None}
