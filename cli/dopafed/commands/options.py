"""What the commands share: their base class, their common flags, and the parsing of those flags' values."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import click
import typer
from typer.core import TyperCommand
from typer.utils import get_params_from_function

from dopafed_client.consent.typed_values import parsed_aliases, parsed_columns
from dopafed_common.data.links import refuse_loop
from dopafed_common.errors import UserError
from dopafed_common.models.families import BY_MODEL_NAME, ON_PIXELS, ON_TOKENS, STUDENTS, TUNINGS

_MAX_NUMBER = 2**63

Unit = Literal["patient", "exam", "image"]


class Command(TyperCommand):
    """A command that has plain help, and that refuses what no command takes, whichever argument it is given as."""

    sections: ClassVar[Mapping[str, str]] = {"Options": ""}
    """The flags under each heading of the help. The first heading also gets every flag that no other names."""

    def __init__(self, name: str | None, **settings: Any) -> None:
        super().__init__(name, **settings)
        declared = get_params_from_function(settings["callback"])
        for parameter in self.params:
            parameter.callback = parameter.callback or _checked_value
            if isinstance(parameter, click.Argument):
                # Click 8.5 clears the help that Typer 0.20 gives an argument, and Flower allows no later Typer.
                parameter.help = getattr(declared[str(parameter.name)].default, "help", None)

    def format_arguments(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write nothing, since `format_options` lists the arguments with every version of Click."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        heading_of = {flag: heading for heading, flags in self.sections.items() for flag in flags.split()}
        rows: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", *self.sections)}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            heading = heading_of.get(parameter.opts[0], next(iter(self.sections)))
            if isinstance(parameter, click.Argument):
                heading = "Arguments"
            if record:  # Typer escapes "[required]" for Rich, even if Rich does not print it.
                rows[heading].append((record[0], record[1].replace("\\[", "[")))
        for heading, own in rows.items():
            if own:
                with formatter.section(heading):
                    formatter.write_dl(own)


def _checked_value(_: click.Context, parameter: click.Parameter, value: object) -> object:
    """Refuse a number that would overflow, and a loop of symbolic links."""
    for one in value if isinstance(value, tuple) else (value,):
        if isinstance(one, int | float) and not abs(one) < _MAX_NUMBER:
            raise click.BadParameter("it has too many digits, or is not a finite number.")
        if isinstance(one, str) and (isinstance(parameter.type, click.Path) or parameter.name == "model"):
            refuse_loop(one)
    return value


class _Group(typer.Typer):
    def command(self, name: str | None = None, *, cls: Any = Command, **settings: Any) -> Any:
        return super().command(name, cls=cls, **settings)


def command_group(description: str) -> typer.Typer:
    """Return an empty group, each of whose commands will be a `Command`."""
    return _Group(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def text_option(metavar: str, words: str, *names: str) -> Any:
    """Return the Typer option for a flag that takes a value, which the help calls `metavar`."""
    return typer.Option(*names, metavar=metavar, help=words)


# Places
Data = Annotated[Path, typer.Argument(help="Class folders, a label file or its folder, or a MedMNIST .npz file.")]
Home = Annotated[
    Path | None, text_option("DIR", "The folder of keys and records. Default: DOPAFED_HOME, or your user data folder.")
]
NewRun = Annotated[Path, text_option("DIR", "The run folder to make.")]
StudyFile = Annotated[Path | None, text_option("FILE", "A study file, which the other flags override.")]
DeviceOption = Annotated[
    Literal["cpu", "cuda", "auto"], typer.Option(help="Where large networks run. auto takes a GPU if there is one.")
]

# The hospitals and their privacy
Hospitals = Annotated[int | None, typer.Option(help="How many hospitals share the data. Default: 10.")]
Partition = Annotated[
    str,
    typer.Option(help="How patients are dealt out: iid (evenly), dirichlet:A (less evenly as A falls) or column:NAME."),
]
Delta = Annotated[float | None, typer.Option(help="The delta of the privacy guarantee. Default: 1e-5.")]
Colluders = Annotated[
    int | None, typer.Option(help="How many hospitals may side with the server without raising epsilon. Default: 1.")
]
UnitOption = Annotated[Unit | None, typer.Option(help="What is protected. Default: patient, if the data has ids.")]
AcceptIds = Annotated[
    str | None, text_option("REASON", "Overrule the identity check: say why each id is one person. Name no patient.")
]
OtherNumbering = Annotated[
    list[str] | None, text_option("DATASET=REASON", "Say why an id means another person in that dataset. Repeatable.")
]

# The model
Model = Annotated[
    str | None,
    text_option(
        "NAME",
        f"The model: {', '.join(BY_MODEL_NAME)}, or a Hugging Face backbone or its folder. Default: DINOv2 small.",
    ),
]
Checkpoint = Annotated[Path | None, text_option("FILE", "The file with the first weights of squeezenet.")]
TuneOption = Annotated[
    str | None,
    typer.Option(
        click_type=click.Choice(TUNINGS), help="Train this part of the backbone too. Default: train only a head on it."
    ),
]
ImageSize = Annotated[
    int | None,
    typer.Option(help="The side of the model's images, in pixels. Default: 224, 112 for volumes, or 32 for cnn."),
]
Student = Annotated[
    str | None,
    typer.Option(
        click_type=click.Choice(list(STUDENTS)),
        help=f"The student's network, which implies --distill. Default: {ON_TOKENS}, or {ON_PIXELS} with --model cnn.",
    ),
]

# The task. A study's plan checks the names, since importing their tables would slow down every command's start.
TaskOption = Annotated[
    str | None,
    text_option(
        "NAME", "What is predicted: classification, which is the default, regression, segmentation or survival."
    ),
]
MultiLabel = Annotated[
    bool | None,
    typer.Option("--multi-label/--single-label", help="Whether an image can have several findings. Default: as found."),
]
TaskFlags = dict[str, Any]
_TASK_FLAGS: dict[str, Any] = {
    "task": TaskOption,
    "range": Annotated[
        str | None, text_option("LOW,HIGH", "For regression: the lowest and the highest value. Default: from the data.")
    ],
    "measured_in": Annotated[str | None, text_option("UNIT", "For regression and survival: the unit, such as years.")],
    "spans": Annotated[
        str | None, text_option("A,B,...", "For survival: the ends of the spans of time. Default: from the data.")
    ],
    "horizons": Annotated[str | None, text_option("A,B,...", "For survival: the times at which the model is scored.")],
    "structures": Annotated[
        str | None,
        text_option("NAME=VALUE,...", "For segmentation: each structure, with its value or #colour in the masks."),
    ],
}
By = Annotated[str | None, text_option("COLUMN", "Also score each group of this column.")]

# The examples
PerOption = Annotated[
    str | None,
    text_option("image|exam|volume|slide|row", "What has one label. Default: image, if it can be."),
]
InputsOption = Annotated[str | None, text_option("COLUMN,...", "The columns that the model learns from, such as age.")]
ChannelsOption = Annotated[str | None, text_option("NAME,...", "The sequences of an example, such as T1,T2,FLAIR.")]
CtWindowOption = Annotated[
    str | None, text_option("CENTRE,WIDTH", "One window for all DICOM CT images, such as 40,400.")
]
Modality = Annotated[str | None, text_option("NAME", "Use only DICOM series of this modality.")]
BodyPart = Annotated[str | None, text_option("NAME", "Use only DICOM series of this body part.")]
Description = Annotated[
    str | None, text_option("PATTERN", "Use only DICOM series with this description, such as '*lung*'.")
]

# Reading the labels
Aliases = Annotated[
    list[str] | None, text_option("NAME=CLASS", "What a label of yours means. NAME=ignore passes over it. Repeatable.")
]
Columns = Annotated[
    str | None,
    text_option("A,B=OURS,...", "The columns that a study may use. After a = comes your header, or none."),
]
ColumnAliases = Annotated[
    list[str] | None, text_option("COLUMN:VALUE=MEANING", "What a value of yours in such a column means. Repeatable.")
]
ColumnUnits = Annotated[
    list[str] | None,
    text_option("COLUMN=UNIT", "Such a column's unit, as in age=months or 'creatinine=88.4 µmol/L'. Repeatable."),
]
SeriesAliases = Annotated[
    list[str] | None,
    text_option("NAME=MEANING", "What a series description or a body part of yours means. Repeatable."),
]
ChannelAliases = Annotated[
    list[str] | None,
    text_option("PATTERN=NAME", "Which channel a sequence, series or file of yours is, or ignore. Repeatable."),
]
ReadingFlags = dict[str, Any]
_TEXT_FLAGS = {
    "file_column": ("NAME", "The column that names the images, folders or DICOM exams; several, as A,B; or 'none'."),
    "label_column": ("NAME", "The column with the class, the findings, the number or the mask."),
    "finding_columns": ("A,B,...", "A column for each finding, in place of --label-column."),
    "time_column": ("NAME", "For survival: the column with the time until the event or the last contact."),
    "event_column": ("NAME", "For survival: the column that says whether the event was seen, or has its date."),
    "entry_column": ("NAME", "For survival by dates: the column with the date from which time is counted."),
    "last_contact_column": ("NAME", "For survival by dates: the column with the date of the last contact."),
    "time_unit": ("UNIT", "For survival: days, weeks, months or years. Default: by the time's header."),
    "date_order": ("dmy|mdy|ymd", "The order in dates such as 03/04/2020, which could be read either way."),
    "patient_column": ("NAME", "The column with the patient's id, or 'none' to use no ids, not even DICOM's."),
    "patient_pattern": ("REGEX", "Find the patient's id in the file's name, with a pattern such as '^([0-9]+)_'."),
    "patient_field": ("NAME", "Take the patient's id from DICOM's PatientID, PatientName or OtherPatientIDs."),
    "exam_column": ("NAME", "The column that says which images make an exam, or 'none'."),
    "split_column": ("NAME", "The column with the split, or 'none'."),
    "sheet": ("NAME", "The sheet to read in an xlsx file."),
    "decimal": ("point|comma", "The decimal mark, for numbers such as 1,234 that could be read either way."),
}
_READING_FLAGS: dict[str, Any] = {
    **{name: Annotated[str | None, text_option(*words)] for name, words in _TEXT_FLAGS.items()},
    "columns": Columns,
    "column_alias": ColumnAliases,
    "column_unit": ColumnUnits,
    "alias": Aliases,
    "series_alias": SeriesAliases,
    "channel_alias": ChannelAliases,
}


def _listed(flags: Iterable[str]) -> str:
    return " ".join(f"--{name.replace('_', '-')}" for name in flags)


TASK_FLAGS = _listed(_TASK_FLAGS)
LABEL_FLAGS = _listed([*(name for name in _TEXT_FLAGS if not name.startswith("patient")), "alias"])
Function = Callable[..., None]


def with_reading(command: Function) -> Function:
    """Give a command the flags for reading data. Its parameter `reading` gets those that were given."""
    return _with_flags(command, "reading", _READING_FLAGS, _parsed_reading)


_PACS_FLAGS = {
    "user": Annotated[
        str | None,
        text_option("NAME", "The user at the PACS. The password is asked for, unless DOPAFED_PACS_PASSWORD has it."),
    ],
    "password_file": Annotated[Path | None, text_option("FILE", "A file that has that user's password.")],
    "token_file": Annotated[
        Path | None, text_option("FILE", "A file that has a bearer token. Default: any in DOPAFED_PACS_TOKEN.")
    ],
    "ca_file": Annotated[
        Path | None, text_option("FILE", "The authority of the PACS's certificate. Default: the system's authorities.")
    ],
    "certificate": Annotated[Path | None, text_option("FILE", "This machine's certificate, if the PACS asks for one.")],
    "key": Annotated[Path | None, text_option("FILE", "That certificate's key, if it is not in the same file.")],
    "aet": Annotated[str | None, text_option("TITLE", "This machine's AE title. Default: DOPAFED.")],
    "unencrypted": Annotated[
        bool | None, typer.Option("--unencrypted", help="Send the password or the token even without TLS.")
    ],
    "pause": Annotated[float | None, text_option("SECONDS", "Wait so long before each request, to spare the PACS.")],
}


def with_pacs(command: Function) -> Function:
    """Give a command the flags for reaching a PACS. Its parameter `access` gets those that were given."""
    return _with_flags(command, "access", _PACS_FLAGS, dict)


def with_task(command: Function) -> Function:
    """Give a command the flags that declare a task. Its parameter `declared` gets the study's keys that they set."""
    return _with_flags(command, "declared", _TASK_FLAGS, _parsed_task)


def _with_flags(
    command: Function, parameter: str, flags: Mapping[str, Any], parsed: Callable[[dict[str, Any]], dict[str, Any]]
) -> Function:
    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in flags}
        given = {name: value for name, value in values.items() if value is not None}
        command(**arguments, **{parameter: parsed(given)})

    own = [one for name, one in inspect.signature(command).parameters.items() if name != parameter]
    keyword = inspect.Parameter.KEYWORD_ONLY
    added = [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in flags.items()]
    with_flags.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    with_flags.__annotations__ = command.__annotations__ | dict(flags)
    return with_flags


def _parsed_reading(given: dict[str, Any]) -> dict[str, Any]:
    for name in ("alias", "series_alias", "channel_alias", "column_alias"):
        if name in given:
            given[f"{name}es"] = parsed_aliases(given.pop(name), f"--{name.replace('_', '-')}")
    if "column_unit" in given:
        given["column_units"] = parsed_aliases(given.pop("column_unit"), "--column-unit")
    if "columns" in given:
        given["columns"] = parsed_columns(given["columns"])
    if "finding_columns" in given:
        given["finding_columns"] = parsed_names(given["finding_columns"])
    return given


def parsed_names(text: str) -> list[str]:
    """Return the names in a list with commas between."""
    return [name.strip() for name in text.split(",")]


def parsed_series(modality: str | None, body_part: str | None, description: str | None) -> dict[str, str] | None:
    """Return the key `model.series` of a study, or None if none of its flags was given."""
    given = {"modality": modality, "body_part": body_part, "description": description}
    return {key: value.strip() for key, value in given.items() if value is not None} or None


def parsed_window(text: str | None) -> tuple[float, float] | None:
    """Return the centre and the width that --ct-window gives."""
    if text is None:
        return None
    return _two_numbers(text, "--ct-window should be a centre and a width, such as 40,400")


def _parsed_task(keys: dict[str, Any]) -> dict[str, Any]:
    if "range" in keys:
        expected = "--range should be the lowest and the highest value, such as 0,100"
        keys["range"] = list(_two_numbers(keys["range"], expected))
    for name in keys.keys() & {"spans", "horizons"}:
        try:
            keys[name] = list(map(float, keys[name].split(",")))
        except ValueError:
            raise UserError(
                f"--{name} should be times with commas between, such as 1,3,5 (found {keys[name]!r})."
            ) from None
    structures = keys.pop("structures", None)
    if structures is not None:
        values: dict[str, list[int | str]] = {}
        for part in structures.split(","):
            name, _, value = map(str.strip, part.partition("="))
            values.setdefault(name, [])
            if value:
                values[name].append(int(value) if value.isdecimal() else value)
        keys |= {"mask_values": values} if any(values.values()) else {"classes": list(values)}
    return keys


def _two_numbers(text: str, expected: str) -> tuple[float, float]:
    try:
        first, second = map(float, text.replace("−", "-").split(","))
    except ValueError:
        raise UserError(f"{expected} (found {text!r}).") from None
    return first, second
