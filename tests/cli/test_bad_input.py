"""Loops of symbolic links, deep nesting and huge numbers each give their cause, and status 2."""

import json
from pathlib import Path

import pytest
from PIL import Image

from dopafed_common.errors import UserError
from dopafed_common.study.terms import Study
from programs import in_process

LOOP, DIGITS, DEEP = "loop of symbolic links", "too many digits", "nested too deeply"
HUGE = "9" * 400
STUDY = 'classes = ["a", "b"]\nhospitals = ["x", "y", "z"]\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for shade, name in enumerate(["data/train/a", "data/train/b", "data/test/a"]):
        Path(name).mkdir(parents=True)
        Image.new("L", (8, 8), shade).save(f"{name}/{shade}.png")
    Path("loop").symlink_to("loop")


def refusal(command):
    done = in_process(*command.split(), status=2)
    return done.out + done.err


@pytest.mark.parametrize(
    "command",
    [
        "data check loop",
        "simulate data --out loop",
        "simulate data --out loop/run",
        "simulate data --out run --model loop",
        "study plan loop",
        "predict data data loop",
        "node review --home loop",
    ],
)
def test_a_loop_as_an_argument(command):
    assert LOOP in refusal(command)


@pytest.mark.parametrize(
    ("link", "target"),
    [("c", "c"), ("labels.csv", "labels.csv"), ("train/c", "c"), ("train/a/c.png", "c.png"), ("train/a/up", "../..")],
)
def test_a_loop_in_a_data_folder(link, target):
    Path("data", link).symlink_to(target)
    assert LOOP in refusal("data check data")


def test_a_loop_that_a_label_file_names():
    Path("data/labels.csv").write_text("file,label\n0.png,a\n1.png,b\n../loop,b\n")
    assert LOOP in refusal("data check data")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[data]\ntest = "loop"', LOOP),
        ('[model]\nname = "loop/backbone"', LOOP),
        ("a = " + "[" * 5000 + "]" * 5000, DEEP),
        ("name = [" + ("{" + "a." * 30 + "a = ") * 100 + "1" + "}" * 100 + "]", DEEP),
        ("[" + "a." * 5000 + "a]", DEEP),
        (f"[privacy]\nepsilon = {HUGE}", f"privacy.epsilon: has {DIGITS}"),
        (f'[model]\ntune = "blocks"\nblocks = {HUGE}', f"model.blocks: has {DIGITS}"),
        (f"[training]\nrounds = {HUGE * 20}", DIGITS),
        (f"[training]\nrounds = 0x{HUGE * 20}", DIGITS),
        ('[data.test_reading]\npatient_pattern = "a{99999999999}"', "should be a regular expression"),
    ],
    ids=lambda value: value[:24],
)
def test_a_study_file(text, cause):
    Path("study.toml").write_text(STUDY + text)
    assert cause in refusal("study plan study.toml")


@pytest.mark.parametrize(
    "command",
    [
        "simulate data --out run --hospitals",
        "simulate data --out run --epsilon",
        "compare data --out run --runs",
        "audit --models",
        "serve data --max-upload",
    ],
)
def test_a_huge_number_as_a_flag(command):
    assert DIGITS in refusal(f"{command} {HUGE}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[" * 5000, DEEP), (f'{{"format": {HUGE}}}', DIGITS), (f'{{"format": {HUGE * 20}}}', DIGITS)],
    ids=["deep", "hundreds", "thousands"],
)
def test_a_json_document(text, cause):
    Path("invitation").write_text(text)
    assert cause in refusal("node join invitation --home home")


def test_a_servers_text_cannot_redraw_the_terminal_through_an_error():
    with pytest.raises(UserError, match=r"tag '\\x1b\[2J'"):
        Study.read(json.dumps({"model": {"kind": "\x1b[2J"}}).encode())
