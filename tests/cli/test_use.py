"""`export`, `evaluate` and `predict`."""

import csv
import io
import json
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from dicoms import write_dicom
from dopafed import RunError, UserError, evaluate, load_image, load_model
from dopafed_common.data.decoding.pixels import ct_window_of
from dopafed_common.display import as_text
from dopafed_common.inference import export as exporting
from dopafed_common.inference.prediction import write_predictions
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.models.spec import HeadSpec, PatchGatSpec, PixelsSpec
from dopafed_common.reports.folder import read_result
from finished import NAMES, random_classifier, write_finished
from hand_made import CNN
from programs import in_process


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_finished(tmp_path_factory.mktemp("run"), CNN.model_copy(update={"ct_window": ct_window_of((40, 400))}))


@pytest.fixture
def images(cells, tmp_path):
    units = np.arange(-200, 200, dtype=np.int16).reshape(20, 20)
    scan = write_dicom(tmp_path / "ct", units, Modality="CT", RescaleIntercept=100)
    return [scan, *sorted((cells / "images").iterdir())[:4]]


def onnx_answers(path, images):
    """As the notes beside it say."""
    notes = json.loads(path.with_name(f"{path.name}.json").read_text())
    size, window = (notes["image_size"],) * 2, notes["ct_window"] and tuple(notes["ct_window"].values())
    planes = [load_image(image, ct_window=window).transpose(2, 0, 1) for image in images]
    pixels = np.array([[Image.fromarray(p).resize(size, Image.Resampling.BICUBIC) for p in each] for each in planes])
    return onnxruntime.InferenceSession(path).run(
        [notes["output"]["name"]], {notes["input"]["name"]: pixels.clip(0, 1)}
    )[0]


@pytest.mark.parametrize(
    "network", ["head", "middle", "mixed", "merged", "findings", "patch-gat", "gat-lite", "gat", "cnn"]
)
def test_onnxruntime_gives_our_probabilities(network, run, tiny_backbone, backbones, images, tmp_path):
    backbone = {"backbone": find_backbone(str(tiny_backbone)).pin, "image_size": 40}
    deeper = backbone | {"backbone": find_backbone(str(backbones("ViT"))).pin}
    spec = {
        "head": HeadSpec(features=48, components=0, bias=0.2, **backbone),
        "mixed": HeadSpec(features=24, components=0, bias=0.2, layers="mixed", **backbone),
        "merged": HeadSpec(features=24, components=0, bias=0.2, layers="merged", **deeper),
        "middle": HeadSpec(features=48, components=5, bias=0.2, balanced=True, layers="middle", **backbone),
        "findings": CNN.model_copy(update={"multi_label": True}),
        "patch-gat": PatchGatSpec(features=24, grid=3, **backbone),
    }.get(network) or PixelsSpec(network=network, image_size=16)
    classifier = random_classifier(spec)
    exporting.export(classifier, read_result(run), tmp_path / "m.onnx")
    ours = classifier.predict(images)
    assert np.ptp(ours, axis=0).max() > 1e-3
    assert np.abs(onnx_answers(tmp_path / "m.onnx", images) - ours).max() < 1e-5
    assert np.abs(onnx_answers(tmp_path / "m.onnx", images[:1]) - ours[:1]).max() < 1e-5
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()


def test_the_export_keeps_the_window_overwrites_nothing_and_checks_itself(run, images, tmp_path, monkeypatch):
    assert "model.onnx.json" in in_process("export", run).out
    assert np.allclose(onnx_answers(run / "model.onnx", images), load_model(run).predict(images), atol=1e-5)
    assert "already exists" in in_process("export", run, status=2).err
    monkeypatch.setattr(exporting, "_onnx", lambda *_: (run / "model.onnx").read_bytes())
    (other := load_model(run)).network.linear.bias.data[0] += 1
    with pytest.raises(RunError, match="Nothing was written"):
        exporting.export(other, read_result(run), tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()


def test_evaluate_scores_the_test_split_by_name_and_refuses_to_skip_an_image(run, images, tmp_path):
    named = load_model(run).predict(images).argmax(axis=1)
    rows = zip(images, [NAMES[2], NAMES[2], "c", "c", NAMES[2]], ["test"] * 4 + ["train"], strict=True)
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "label", "split"), *rows])
    before = sorted(run.iterdir())
    assert "'c'" in in_process("evaluate", run, tmp_path, status=2).err
    done = in_process("evaluate", run, tmp_path, "--json", "--alias", f"c={NAMES[1]}")
    expected = np.zeros((3, 3), int)
    np.add.at(expected, ([2, 2, 1, 1], named[:4]), 1)
    scores = json.loads(done.out)
    assert (scores["images"], scores["confusion"], scores["recall"][NAMES[0]]) == (4, expected.tolist(), None)
    assert "kappa" in scores
    assert "ε does not cover them" in done.err
    assert sorted(run.iterdir()) == before
    images[0].write_text("no picture")
    with pytest.raises(UserError, match="ct is not a PNG"):
        evaluate(run, tmp_path, split="all", reading={"aliases": {"c": NAMES[1]}}, progress=False)


def test_predict_writes_rows_before_it_has_listed_everything_and_reads_archives(run, cells, tmp_path):
    shutil.copytree(cells / "images", tmp_path / "all" / "a")
    (tmp_path / "all" / "b").mkdir()
    np.savez(tmp_path / "set.npz", test_images=np.zeros((2, 5, 5), np.uint8))

    class Output(io.StringIO):
        def flush(self):
            if not (late := tmp_path / "all" / "b" / "late").exists():
                write_dicom(late, np.eye(4, dtype=np.uint8))

    write_predictions(load_model(run), [tmp_path / "all", tmp_path / "set.npz"], output := Output())
    header, *rows = csv.reader(output.getvalue().splitlines())
    assert header[-2:] == [f"'{NAMES[2]}", "warning"]
    assert [row[0].removeprefix(str(tmp_path)) for row in rows[300:]] == [
        "/all/b/late",
        *(f"/set.npz/test_images/{n}" for n in (0, 1)),
    ]


@pytest.mark.parametrize(
    ("cell", "safe"),
    [
        ("=1", "'=1"),
        (" @x", "' @x"),
        ("\t1", "'\t1"),
        ("a;-1", "a;'-1"),
        ("a\n+1", "a\n'+1"),
        ("\uff1d1", "'\uff1d1"),
        ("a-b=c", "a-b=c"),
    ],
)
def test_no_part_of_a_cell_starts_a_formula(cell, safe):
    assert as_text(cell) == safe
