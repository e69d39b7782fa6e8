"""The manual's examples. The researcher's guides are run on generated images, and every other command is parsed."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import click
import numpy as np
import pytest
import typer
from PIL import Image

import write_reference
from dopafed.commands.main import app
from dopafed_common.study.plan import Plan
from programs import in_process
from shortcuts import default_rounds, everywhere

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A later guide uses the run folders of an earlier one.
GUIDES = [
    *("data", "simulation", "exams", "regression", "segmentation"),
    *("distillation", "evaluation", "models", "adapting", "paper"),
]


def blocks(page, *languages):
    found = re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", page.read_text(encoding="utf-8"))
    return [(language, block) for language, block in found if language in languages]


def commands(block):
    """The arguments of each dopafed command in a block, up to any redirection."""
    lines = re.findall(r"(?m)^dopafed (.*?)(?: > .*)?$", block.replace("\\\n", ""))
    return [shlex.split(line, comments=True) for line in lines]


def parse(arguments):
    command = typer.main.get_command(app)
    while isinstance(command, click.Group):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context("dopafed", list(arguments))


@pytest.mark.quick
def test_the_reference_is_that_of_todays_code():
    for name, text in write_reference.pages().items():
        assert (write_reference.FOLDER / name).read_text(encoding="utf-8") == text, "Run docs/write_reference.py."


@pytest.mark.quick
def test_every_command_in_the_manual_has_flags_that_exist():
    found = [one for page in PAGES for _, block in blocks(page, "sh") for one in commands(block)]
    assert len(found) > 50
    for arguments in found:
        parse(arguments)
    with pytest.raises(click.NoSuchOption):
        parse(["simulate", "DATA", "--out", "run", "--hospital-count", "3"])


@pytest.mark.quick
def test_every_study_file_in_the_manual_is_valid():
    found = [(page, block) for page in PAGES for _, block in blocks(page, "toml")]
    assert found
    for page, block in found:
        Plan.checked(tomllib.loads(block), page.name)


def draw(path, random, has_spot):
    """Write an image, and return the mask of its spot."""
    mask = np.zeros((16, 16), bool)
    top, left = random.integers(0, 10, 2)
    mask[top : top + 6, left : left + 6] = has_spot
    pixels = np.where(mask[..., None], (110, 30, 140), random.normal((200, 150, 150), 12, (16, 16, 3)))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(path)
    return mask


def write_dataset(folder, random, splits):
    rows = ["file,label,patient,split,sex,age"]
    for number, split in enumerate(splits):
        label = ["normal", "abnormal"][number % 2]
        draw(folder / f"{number}.png", random, label == "abnormal")
        sex = random.choice(["female", "male"])
        rows.append(f"{number}.png,{label},{folder.name}-{number},{split},{sex},{random.integers(20, 90)}")
    (folder / "labels.csv").write_text("\n".join(rows))


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The datasets that the guides name, and a tiny network in a folder that has the default backbone's name."""
    import torch
    from transformers import Dinov2Config, Dinov2Model

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=12, num_hidden_layers=2, num_attention_heads=1, image_size=56, patch_size=28)
    Dinov2Model(config).save_pretrained("facebook/dinov2-small")
    Path("facebook/dinov2-small/preprocessor_config.json").write_text('{"do_normalize": false}')
    random = np.random.default_rng(0)
    write_dataset(Path("DATA"), random, ["train"] * 60 + ["test"] * 20 + ["public"] * 12)
    write_dataset(Path("OTHER_DATA"), random, ["train"] * 200 + ["test"] * 20)
    rows = ["file,label,patient"]
    for number in range(1, 31):
        for side in ("left", "right"):
            draw(Path(f"EXAMS/case-{number}/{side}.png"), random, number % 2)
        rows.append(f"case-{number},{['normal', 'abnormal'][number % 2]},p{number}")
        mask = draw(Path(f"MASKED/images/{number}.png"), random, True)
        Path("MASKED/masks").mkdir(exist_ok=True)
        Image.fromarray(mask).save(f"MASKED/masks/{number}.png")
    Path("EXAMS/labels.csv").write_text("\n".join(rows))
    Path("IMAGES").mkdir()
    shutil.copy("DATA/1.png", "IMAGES")


@pytest.fixture
def few_rounds():
    """The guides take the default number of rounds, and what their models learn here is not looked at."""
    with everywhere(default_rounds, 5):
        yield


@pytest.mark.usefixtures("seeded_noise", "few_rounds", "readers_folder")
def test_the_guides_examples_run_in_their_order():
    for guide in GUIDES:
        for language, block in blocks(ROOT / "docs" / f"{guide}.md", "sh", "python"):
            if language == "python":
                exec(block, {})
            # A node's commands need a deployment, which the tutorial's test has.
            for arguments in commands(block):
                if arguments[0] != "node":
                    in_process(*arguments)
    for made in ("paper/methods.txt", "runs/final/model.safetensors", "runs/own/report.html", "masks", "attention"):
        assert Path(made).exists()
