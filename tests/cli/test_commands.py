import inspect
import subprocess
import sys

import pytest
import typer

import dopafed as api
from dopafed.commands.main import app
from programs import dopafed, in_process


@pytest.mark.parametrize("command", [[], ["simulate"], ["node", "run"], ["server"], ["study", "plan"]])
def test_help_imports_nothing_slow(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dopafed", *command, "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, done.stdout[:6]) == (0, "Usage:")
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "flwr", "grpc", "pydantic"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--epsilon", "0"], "privacy.epsilon"),
        (["--epsilon", "nan"], "'--epsilon': it has too many digits, or is not a finite number"),
        (["--delta", "inf"], "'--delta': it has too many digits, or is not a finite number"),
        (["--colluders", "-1"], "privacy.colluders"),
        (["--colluders", "10"], "privacy.colluders"),
        (["--hospitals", "2"], "min_hospitals"),
        (["--hospitals", "0"], "hospitals should be"),
        (["--partition", "dirichlet:0"], "partition should be"),
        (["--partition", "column:ward"], "no column 'ward'"),
        (["--study", "absent.toml"], "no study file"),
        (["--unit", "ward"], "--unit"),
        (["--accept-ids", " "], "--accept-ids is not valid"),
        (["--distill"], "needs public images"),
        (["--model", "cnn", "--student", "patch-gat"], "use gat-lite"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_writes_nothing(cells, tmp_path, flags, words):
    assert words in dopafed("simulate", cells, "--out", "run", *flags, cwd=tmp_path, status=2).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["node", "review"], "node join"),
        (["server", "invite", "a"], "server init"),
        (["node", "join", "absent.invite"], "no invitation"),
        (["predict", ".", "image.png"], "finished run"),
    ],
)
def test_a_missing_step_is_named(tmp_path, command, words):
    assert words in dopafed(*command, cwd=tmp_path, status=2).stderr


def test_study_new_never_overwrites(tmp_path):
    dopafed("study", "new", "study.toml", cwd=tmp_path)
    assert (tmp_path / "study.toml").read_text() == dopafed("study", "new").stdout
    assert "already exists" in dopafed("study", "new", "study.toml", cwd=tmp_path, status=2).stderr


def test_a_locale_without_greek_letters_still_gets_its_output(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    (tmp_path / "study.toml").write_text('classes = ["a", "b"]\nhospitals = ["x", "y", "z"]\nmodel.name = "cnn"')
    assert "ε = 2.99" in dopafed("study", "plan", cwd=tmp_path).stdout


def test_the_help_of_simulate_groups_its_flags():
    sections = dict(part.split(":\n", 1) for part in dopafed("simulate", "--help").stdout.split("\n\n")[2:])
    assert "--epsilon" in sections["Privacy"]
    assert sections["The run"].count("\n  --") <= 6  # A new flag belongs in a section.


def commands_under(command):
    yield command
    for inner in getattr(command, "commands", {}).values():
        yield from commands_under(inner)


def test_every_command_option_and_argument_has_help():
    commands = list(commands_under(typer.main.get_command(app)))
    assert [command.name for command in commands if not command.help] == []
    assert [(command.name, one.name) for command in commands for one in command.params if not one.help] == []
    shown = in_process("predict", "--help").out
    assert shown.count("A finished run's folder.  [required]") == 1


def test_every_function_of_the_api_describes_its_arguments_and_result():
    functions = [getattr(api, name) for name in api.__all__ if name.islower()]
    for function in functions:
        assert "Returns:" in function.__doc__
        assert [name for name in inspect.signature(function).parameters if f"{name}: " not in function.__doc__] == []
