import json
import shutil

import numpy as np
import pytest
from PIL import Image

from dicoms import write_dicom
from programs import dopafed


@pytest.fixture
def export(tmp_path):
    (folder := tmp_path / "export").mkdir()
    for number in range(8):
        pixels = np.random.default_rng(number).integers(256, size=(8, 8), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def test_sound_data_is_counted_and_drawn_as_the_model_sees_it(export, tmp_path):
    write_dicom(export / "ct", np.full((4, 4), 100, np.int16), Modality="CT", RescaleSlope=1, RescaleIntercept=0)
    (export / "labels.tsv").write_text("Bild\tlabel\tpatient\nct\ta\t007\n1\tB\t7\n2\tb \t7\n3\tunsure\t8\n")
    flags = "--file-column", "Bild", "--alias", "unsure=ignore", "--ct-window", "-100,800", "--accept-ids", "Two"
    report = json.loads(
        dopafed("data", "check", export, "--json", "--contact-sheet", tmp_path / "s.png", *flags).stdout
    )
    assert [report[key] for key in ("images", "patients", "classes", "problems")] == [3, 2, {"a": 1, "B": 2}, []]
    for words in ("'007' and '7'", "Left out by an alias", "not used", "CT in the study's window"):
        assert words in " ".join(report["notes"])
    assert Image.open(tmp_path / "s.png").getpixel((100, 140)) == (191, 191, 191)  # Three quarters through the window.
    assert "new .png" in dopafed("data", "check", export, "--contact-sheet", tmp_path / "s.png", status=2).stderr


def test_every_problem_is_named_in_one_pass(export, tmp_path):
    Image.open(export / "0.png").save(export / "copy.bmp")
    shutil.copy(export / "1.png", export / "twin.png")
    shutil.copy(export / "6.png", export / "again.png")
    (export / "2.png").write_bytes((export / "2.png").read_bytes()[:60])
    rows = "0,a,p,train copy,b,p,train 1,a,q,train twin,a,r,test 2,,s,train gone,a,s,train 3,a,t,train 4,a,t,test"
    rows += " 5,c,u,train 6,a,v,train again,a,v,train 7,a,,train"
    (export / "labels.csv").write_text("file,label,patient,split\n" + rows.replace(" ", "\n"))
    (tmp_path / "study.toml").write_text('classes = ["a", "b"]')
    done = dopafed("data", "check", export, "--json", "--study", tmp_path / "study.toml", status=2)
    expected = [
        "line 6: '2.png' has no label",
        "line 7: there is no file 'gone'",
        "line 13: '7.png' has no patient",
        "patient 't' is in the splits test and train",
        "the label 'c' is not among the study's classes",
        "2.png cannot be decoded",
        "copy.bmp are the same image, with conflicting labels (a; b)",
        "twin.png are the same image, in the splits test and train, under different patients",
    ]
    for problem, words in zip(json.loads(done.stdout)["problems"], expected, strict=True):
        assert words in problem


def test_data_that_cannot_be_listed_still_gives_a_report_and_names_stay_text(export):
    assert "has no label" in json.loads(dopafed("data", "check", export, "--json", status=2).stdout)["problems"][0]
    (export / "a\x1b[2J").mkdir()
    (export / "a\x1b[2J" / "x").write_text("no picture")
    words = dopafed("data", "check", export, status=2).stdout
    assert "\x1b" not in words
    assert "a\\x1b[2J/x is not a PNG" in words
