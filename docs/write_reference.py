"""Write the reference of the commands, the study file, the Python API and the allowed backbones from the code.

    python docs/write_reference.py

A test fails if the pages in docs/reference differ from what this writes.
"""

import ast
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import click
import typer
from pydantic import BaseModel

import dopafed
from dopafed.commands.main import app
from dopafed_common.inputs.backbones.architectures import ARCHITECTURES
from dopafed_common.inputs.backbones.onnx_graph import OPERATORS
from dopafed_common.inputs.backbones.settings import WITH_TEXT
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.classes import DecisionKeys

FOLDER = Path(__file__).parent / "reference"
_NOTICE = "<!-- docs/write_reference.py writes this page from the code. -->"
_FIRST_KEYS = "format", "name", "hospitals", "task_name", "classes", "multi_label", "ordered"
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def pages() -> dict[str, str]:
    """Return the text of each generated page, by its file name."""
    parts = {
        "commands.md": _commands(),
        "study-file.md": _study_file(),
        "python.md": _python(),
        "allowed.md": _allowed(),
    }
    return {name: "\n\n".join([_NOTICE, *blocks]) + "\n" for name, blocks in parts.items()}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _commands() -> Iterator[str]:
    commands = dict(_leaves(typer.main.get_command(app), "dopafed"))
    flags = {name: _flags(command) for name, command in commands.items()}
    # Every command that reads a dataset has these flags, so they are listed once. So are others that several share.
    readers = [rows for rows in flags.values() if any(row[0].startswith("`--label-column") for row in rows)]
    reading = [row for row in readers[0] if all(row in rows for rows in readers)]
    uses = Counter(row for rows in flags.values() for row in rows if row[0].startswith("`--") and row not in reading)
    shared = [row for row, count in uses.items() if count > 2]
    yield "# Commands"
    for name, command in commands.items():
        yield f"## {name}"
        yield inspect.cleandoc(command.help or "")
        own = [row for row in flags[name] if row not in reading and row not in shared]
        if own:
            yield _table(("Argument or flag", "Meaning"), own)
        names = [f"`{row[0].strip('`').split()[0]}`" for row in flags[name] if row in shared]
        if names:
            yield f"[Shared flags](#shared-flags): {', '.join(names)}."
        if flags[name] in readers:
            yield "It also takes the flags for [reading data](#reading-data)."
    yield "## Reading data"
    yield _table(("Flag", "Meaning"), reading)
    yield "## Shared flags"
    yield _table(("Flag", "Meaning"), sorted(shared))


def _leaves(command: click.Command, name: str) -> Iterator[tuple[str, click.Command]]:
    if command.hidden:
        return
    if not isinstance(command, click.Group):
        yield name, command
        return
    for word, inner in command.commands.items():
        yield from _leaves(inner, f"{name} {word}")


def _flags(command: click.Command) -> list[tuple[str, str]]:
    context = click.Context(command)
    records = [parameter.get_help_record(context) for parameter in command.params]
    return [(f"`{flag}`", meaning.replace("*", "\\*")) for flag, meaning in filter(None, records)]


def _study_file() -> Iterator[str]:
    yield "# The study file"
    yield "`dopafed study new` writes a commented study file in TOML. Its paths are relative to the file."
    yield from _section(Plan, [])


def _section(model: type[BaseModel], path: list[str]) -> Iterator[str]:
    """Yield one TOML table's keys, and then the tables inside it."""
    meanings = _attribute_docstrings(model)
    schema = model.model_json_schema()["properties"]
    rows, inner = [], []
    first = _FIRST_KEYS if model is Plan else model.__annotations__
    for name in dict.fromkeys([*first, *model.model_fields]):
        field = model.model_fields[name]
        if name in DecisionKeys.model_fields:  # Only `calibrate` sets these, in a finished model.
            continue
        key = field.alias or name
        assert name in meanings, f"{model.__name__}.{name} needs a docstring"
        table = _model_in(field.annotation)
        if table:
            inner.append((table, [*path, key], meanings[name]))
        else:
            rows.append([f"`{key}`", _values(schema[key]), meanings[name]])
    yield _table(["Key", "Values", "Meaning"], rows)
    for table, inner_path, meaning in inner:
        yield f"## `[{'.'.join(inner_path)}]`"
        yield meaning
        yield from _section(table, inner_path)


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)


def _attribute_docstrings(model: type[BaseModel]) -> dict[str, str]:
    found = {}
    for parent in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        (definition,) = ast.parse(inspect.getsource(parent)).body
        for field, after in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = inspect.cleandoc(after.value.value)
    return found


def _values(schema: dict[str, Any]) -> str:
    """Return a key's choices or bounds and its default, from its JSON schema."""
    own = schema | schema.get("anyOf", [{}])[0]
    allowed = [f"`{choice}`" for choice in own.get("enum", [])]
    allowed += [f"{sign} {own[bound]:g}" for bound, sign in _BOUNDS.items() if bound in own]
    words = ", ".join(allowed) or own.get("type", "").replace("object", "table")
    default = schema.get("default")
    if default in (None, "", [], {}):
        return words
    return f"{words}; default `{str(default).lower()}`"


def _python() -> Iterator[str]:
    yield "# The Python API"
    yield inspect.getdoc(dopafed)
    for name in sorted(dopafed.__all__, key=lambda name: (name.endswith("Error"), name.lower())):
        member = getattr(dopafed, name)
        yield f"## {name}"
        yield from _described(f"dopafed.{name}", member)
        if inspect.isclass(member):
            for method, function in vars(member).items():
                if inspect.isfunction(function) and not method.startswith("_"):
                    yield from _described(f"{name}.{method}", function)


def _described(name: str, member: Callable[..., Any]) -> Iterator[str]:
    assert member.__doc__, f"{name} needs a docstring"
    if not name.endswith("Error"):
        parameters = inspect.signature(member).parameters.values()
        bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
        yield f"**`{name}{inspect.Signature(bare)}`**"
    # An indented entry under "Args:" becomes an item of a list, and "Returns:" begins a paragraph.
    text = re.sub(r"(?m)^    (\*{0,2}\w+): ", r"- `\1`: ", inspect.getdoc(member).replace("Args:\n", ""))
    yield re.sub(r"(?m)^(Returns|Raises):\n +", r"\1: ", text)


def _allowed() -> Iterator[str]:
    yield "# Allowed backbones"
    yield "A [backbone](../backbones.md) from transformers may have one of these values of `model_type`:"
    yield ", ".join(f"`{name}`" for name in sorted([*ARCHITECTURES, *WITH_TEXT]))
    yield "An ONNX graph may use these operators:"
    yield ", ".join(f"`{name}`" for name in sorted(OPERATORS))


if __name__ == "__main__":
    for page, text in pages().items():
        (FOLDER / page).write_text(text, encoding="utf-8")
