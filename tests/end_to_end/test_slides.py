"""Studies by slide, from `data check` to the heat map, and at a node."""

import base64
import csv
import io
import json
import re
import shutil
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dopafed as api
from dopafed.web.classifying import classifying_app
from dopafed_common.hosting import hosting
from dopafed_common.reports.folder import read_result
from lone_node import LoneNode
from programs import free_address, in_process
from slides import BLUE, PINK, drawing, save_dicom, save_svs, save_tiff

pytestmark = pytest.mark.usefixtures("seeded_noise")
MICRONS, TILE = 2, 64


def save_slide(folder, number):
    """Save nine tiles of tissue. In a slide with an odd number, one of them is blue."""
    left, top = TILE * (number % 3), TILE * (number // 3 % 3)
    patches = [(0, 0, 3 * TILE, 3 * TILE, np.add(PINK, (number % 7, number // 7, 0)))]
    patches += [(left, top, left + TILE, top + TILE, BLUE)] * (number % 2)
    pixels, label = drawing(patches, 4 * TILE, MICRONS), np.full((40, 40, 3), number, np.uint8)
    pixels[: 3 * TILE // MICRONS : 4, : 3 * TILE // MICRONS] -= 20
    if number % 10 == 3:
        return save_dicom(folder / f"s{number}", pixels, MICRONS, label=label, patient=f"p{number}")
    if number % 4 < 2:
        return save_svs(folder / f"s{number}.svs", pixels, MICRONS, label=label)
    return save_tiff(folder / f"s{number}.tif", pixels, MICRONS, label=label)


def write_slides(folder, count):
    rows = ["slide_id,patient,label,split"]
    for number in range(count):
        save_slide(folder, number)
        rows.append(f"s{number},p{number},{'xy'[number % 2]},{'test' if number >= 48 else 'train'}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


def test_a_study_of_slides_learns_and_shows_where_it_looked(tmp_path, tiny_backbone):
    data, run = write_slides(tmp_path / "data", 60), tmp_path / "run"
    (tmp_path / "study.toml").write_text(f"[model]\nmicrons_per_pixel = {MICRONS}\n[training]\nrounds = 20\n")
    settings = {"hospitals": 3, "epsilon": 50, "model": str(tiny_backbone), "image_size": TILE // MICRONS}
    result = api.simulate(data, run, study=tmp_path / "study.toml", progress=False, **settings)
    assert result["test"]["images"] == 12
    assert result["test"]["auc"] > 0.9
    assert json.loads(in_process("evaluate", run, data, "--json").out)["auc"] == result["test"]["auc"]

    for number in (5, 7):
        save_slide(tmp_path / "new", number)
    printed = in_process("predict", run, tmp_path / "new", "--out", tmp_path / "maps").out
    first, second = csv.DictReader(io.StringIO(printed))
    for row, place in ((first, (5 / 8, 3 / 8)), (second, (3 / 8, 5 / 8))):
        red, green, _ = np.asarray(Image.open(row["heat_map"])).astype(int).transpose(2, 0, 1)
        rows, columns = np.nonzero(red - green > 120)
        assert (columns.mean() / red.shape[1], rows.mean() / len(red)) == pytest.approx(place, abs=0.02)

    content = (tmp_path / "new/s5.svs").read_bytes()
    with hosting(classifying_app(api.load_model(run), read_result(run), "", 2**20), free_address()) as url:
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, content).read()
    assert base64.b64encode(Path(first["heat_map"]).read_bytes()) in page


def test_a_node_adds_slides_and_approves_a_study_of_them(tmp_path, tiny_backbone):
    data, node = write_slides(tmp_path / "data", 4), LoneNode(tmp_path / "node")
    assert "much coarser than the study" in in_process("data", "check", data, status=2).out
    (tmp_path / "study.toml").write_text(f'[model]\nper = "slide"\nmicrons_per_pixel = {MICRONS}')
    checked = json.loads(in_process("data", "check", data, "--study", tmp_path / "study.toml", "--json").out)
    assert (checked["per"], checked["exams"], checked["problems"]) == ("slide", 4, [])
    node.add(data)
    save_svs(data / "s0.svs", drawing([(0, 0, 99, 99, PINK)], 256, MICRONS), MICRONS)
    model = {"name": str(tiny_backbone), "per": "slide", "image_size": 32, "microns_per_pixel": MICRONS}
    digest = node.propose(**{f"model__{key}": value for key, value in model.items()}).digest
    review = " ".join(node.command("review", digest).out.split())
    assert "Tiles: 64 µm wide, at 2 µm a pixel" in review
    assert re.search(r"At its capacity it has 392 tiles, which need 1 MB of disk\. .* hours", review)
    printed = node.command("approve", digest, "--dataset", data.name)
    assert "s0.svs has changed" in printed.out + printed.err
    assert node.patients() == ["p0", "p1", "p2", "p3"]


def test_equal_tiles_pass_the_identity_check_and_a_copied_folder_does_not(tmp_path):
    data, node = tmp_path / "tiles", LoneNode(tmp_path / "node")
    for number in range(3):
        folder = data / "xy"[number % 2] / f"p{number}"
        folder.mkdir(parents=True)
        for place, seed in enumerate([100, 101, number]):
            pixels = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"0_{place}.png")
    flags = "--per", "slide", "--patient-pattern", "/(p[0-9])/"
    in_process("data", "check", data, *flags)
    node.add(data, *flags)
    shutil.copytree(data / "x/p0", data / "x/p4")
    assert "have the same image" in node.update(data, status=2).err
