"""Studies that outline structures, on pictures and on volumes."""

import base64
import csv
import io
import json
import urllib.request

import nibabel
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from pydicom.uid import EnhancedCTImageStorage

import dopafed as api
from dopafed.web.classifying import classifying_app
from dopafed_client.boundary.file_list import FileList
from dopafed_common.display import silent
from dopafed_common.hosting import hosting
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import build
from dopafed_common.reports.folder import read_result
from dopafed_common.stages.table import joined
from lone_node import LoneNode
from programs import free_address, in_process
from scans import write_enhanced, write_nifti, write_series
from unpaced import prepare_unpaced

pytestmark = pytest.mark.usefixtures("seeded_noise")


def ball(random, shape):
    places = np.moveaxis(np.indices(shape), 0, -1) / shape
    return np.linalg.norm(places - random.uniform(0.3, 0.7, len(shape)), axis=-1) < random.uniform(0.2, 0.3)


def write_spots(folder, count):
    """Pictures of two sizes, two for each patient, with a red spot. One in ten is healthy."""
    random, rows = np.random.default_rng(0), ["file,patient,split"]
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number in range(count):
        inside = ball(random, (40, 56) if number % 2 else (64, 48)) & (number % 10 != 9)
        pixels = random.integers(60, size=(*inside.shape, 3)) + np.where(inside[..., None], [190, 90, 60], [0, 40, 90])
        Image.fromarray(pixels.astype(np.uint8)).save(folder / "images" / f"{number}.png")
        Image.fromarray(inside).save(folder / "masks" / f"{number}.png")
        rows.append(f"images/{number}.png,p{number // 2},{'test' if number < 20 else 'train'}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


def simulated(data, folder, backbone, **settings):
    (folder / "study.toml").write_text("[training]\nrounds = 40\n[evaluation]\nheld_out = 0.3")
    settings |= {"hospitals": 3, "epsilon": 100, "model": str(backbone), "image_size": 64, "task": "segmentation"}
    return folder / "run", api.simulate(data, folder / "run", study=folder / "study.toml", progress=False, **settings)


def dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum()) if first.any() or second.any() else 1


def rows_of(*arguments):
    return list(csv.DictReader(io.StringIO(in_process("predict", *arguments).out)))


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    return write_spots(tmp_path_factory.mktemp("spots"), 160)


@pytest.fixture(scope="module")
def on_pictures(spots, tiny_backbone, tmp_path_factory):
    return simulated(spots, tmp_path_factory.mktemp("pictures"), tiny_backbone, classes=["spot"], adapt=False)


def test_outlines_are_learned_and_scored(on_pictures, spots):
    run, result = on_pictures
    assert min(result["test"]["dice"], result["evaluation"]["dice"]["value"]) > 0.7
    assert 0 < result["evaluation"]["dice"]["margin"] < 0.1
    assert (result["privacy"]["unit"], result["test"]["measured_in"]) == ("patient", "pixels")
    assert json.loads(in_process("evaluate", run, spots, "--json").out)["dice"] == pytest.approx(result["test"]["dice"])
    page = (run / "report.html").read_text()
    assert (page.count("spot in yellow: Dice"), "MB for each image that trains" in page) == (6, True)
    assert not any("data:image/jpeg" in path.read_text() for path in run.glob("simulation/hospitals/**/report.html"))


def test_predict_writes_the_masks_that_were_scored_and_an_export_agrees(on_pictures, spots, tmp_path):
    run, result = on_pictures
    rows = {row["file"]: row for row in rows_of(run, spots, "--out", tmp_path / "out")}
    assert len(rows) == 160
    in_process("export", run, "--out", tmp_path / "m.onnx")
    model, session, scores = api.load_model(run), onnxruntime.InferenceSession(tmp_path / "m.onnx"), []
    for number in range(20):
        row = rows[str(image := spots / "images" / f"{number}.png")]
        said, true = (np.asarray(Image.open(path)) > 0 for path in (row["mask"], spots / "masks" / image.name))
        scores.append(dice(said, true))
        assert (float(row["spot"]), row["measured_in"]) == (said.sum(), "pixels")
        assert np.array_equal(model.predict([image])[0][0], said)
        maps = torch.from_numpy(session.run(None, {"pixels": model.pictures(image)})[0])
        enlarged = torch.nn.functional.interpolate(maps, said.shape, mode="bilinear")[0, 0].numpy() >= 0.5
        assert np.sum(enlarged != said) <= 1
    assert np.mean(scores) == pytest.approx(result["test"]["dice"])
    assert "not an empty folder" in in_process("predict", run, spots, "--out", tmp_path / "out", status=2).err


def test_serve_draws_the_outline_and_gives_the_mask(on_pictures, spots):
    model, image = api.load_model(on_pictures[0]), spots / "images" / "1.png"
    with hosting(classifying_app(model, read_result(on_pictures[0]), "", 10**6), free_address()) as url:
        post = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        answer, page = (post(url.rstrip("/") + route, image.read_bytes()).read() for route in ("/predict", "/"))
    mask = np.asarray(Image.open(io.BytesIO(base64.b64decode(json.loads(answer)["mask"]["base64"])))) > 0
    assert np.array_equal(mask, model.predict([image])[0][0])
    drawn = Image.open(io.BytesIO(base64.b64decode(page.split(b"image/png;base64,")[1].split(b'"')[0])))
    assert (np.asarray(drawn) == [255, 225, 0]).all(axis=2).sum() > 100


def test_adapt_and_compare_build_on_it(on_pictures, spots, tmp_path):
    run, result = on_pictures
    own = api.adapt(run, spots, out=tmp_path / "own", progress=False)
    assert own["shared"]["dice"] == pytest.approx(result["test"]["dice"])
    assert min(own["alone"]["dice"], own["adapted"]["dice"]) > 0.7
    done = in_process("evaluate", tmp_path / "own", spots, "--json")
    assert (json.loads(done.out)["dice"], "NOT PRIVATE" in done.err) == (pytest.approx(own["adapted"]["dice"]), True)
    at_node = api.adapt(next(run.glob("simulation/hospitals/*/node/runs/*")), out=tmp_path / "node", progress=False)
    assert at_node["adapted"]["dice"] > 0.6
    (tmp_path / "study.toml").write_text(f"[training]\nrounds = 2\nstart_from = '{run}'")
    flags = "--hospitals", 3, "--runs", 1, "--epsilon", 100, "--no-tuning", "--study", tmp_path / "study.toml"
    in_process("compare", spots, "--out", tmp_path / "c", *flags)
    assert min(row["dice"] for row in json.loads((tmp_path / "c" / "comparison.json").read_text())["results"]) > 0.65


def test_data_check_counts_masks_and_draws_them(tmp_path):
    data = write_spots(tmp_path / "data", 10)
    Image.new("1", (9, 9)).save(data / "masks" / "0.png")
    flags = "--task", "segmentation", "--json", "--contact-sheet", tmp_path / "sheet.png"
    report = json.loads(in_process("data", "check", data, *flags, status=2).out)
    assert report["classes"] == {"lesion": 8, "empty masks": 1}
    assert ["has 9 × 9 pixels, and its image 48 × 64" in problem for problem in report["problems"]] == [True]
    assert (np.asarray(Image.open(tmp_path / "sheet.png")) == [255, 225, 0]).all(axis=2).sum() > 1000


@pytest.mark.usefixtures("all_threads")
def test_a_patient_s_vectors_depend_on_nobody_else_and_a_changed_mask_is_skipped(tiny_backbone, tmp_path):
    node, data = LoneNode(tmp_path / "home"), write_spots(tmp_path / "data", 28)
    assert "add --task segmentation" in in_process("data", "check", data, status=2).out
    node.add(data)
    settings = {"task": "segmentation", "classes": ["spot"], "model__name": str(tiny_backbone), "model__image_size": 32}
    terms = node.propose(**settings, evaluation__share=1.0).terms
    node.approve(data, **settings, evaluation__share=1.0)
    files, network = list(node.frozen().values()), build(terms.model, 1)
    torch.nn.init.normal_(network.linear.weight, std=5, generator=torch.Generator().manual_seed(0))
    queries = {"statistics": b"", "training": weights_of(network), "evaluation": joined([weights_of(network)])}

    def vectors(files):
        sources = prepare_unpaced(FileList(files=files), [], terms, bytes(32), Machine(), silent)
        for name, source in sources.items():
            source.take_query(queries[name])
        return {
            name: {row.tobytes() for row in source.vectors(np.arange(source.size))} for name, source in sources.items()
        }

    everyone, others = vectors(files), vectors([file for file in files if file.patient not in ("p0", "p10")])
    assert [len(everyone[name] - others[name]) for name in queries] == [1, 1, 1]
    assert all(others[name] < everyone[name] for name in queries)
    for number in (0, 1, 20, 21):
        Image.open(data / "masks" / f"{number}.png").transpose(0).save(data / "masks" / f"{number}.png")
    assert vectors(files) == others


def scan_and_mask(seed):
    random = np.random.default_rng(seed)
    inside = ball(random, (10, 20, 24))
    return (random.normal(0, 20, inside.shape) + 400 * inside).astype(np.int16), inside


@pytest.fixture(scope="module")
def on_volumes(tiny_backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("volumes")
    for number in range(60):
        scan, inside = scan_and_mask(number)
        write_nifti(folder / "data" / "imagesTr" / f"{number}_0000.nii.gz", scan, ("LPS", "RAS", "PIR")[number % 3])
        write_nifti(folder / "data" / "labelsTr" / f"{number}.nii.gz", 7 * inside.astype(np.uint8))
    return simulated(folder / "data", folder, tiny_backbone, mask_values={"ball": 7})


def test_a_volume_s_mask_comes_back_in_its_own_format_and_geometry(on_volumes, tmp_path):
    run, result = on_volumes
    assert (result["privacy"]["unit"], result["test"]["per"], result["test"]["measured_in"]) == ("exam", "volume", "mm")
    assert result["test"]["dice"] > 0.7
    scan, inside = scan_and_mask(99)
    turned = nibabel.load(write_nifti(tmp_path / "in" / "turned.nii", scan, "SLA"))
    tags = {"FrameOfReferenceUID": "1.2.7", "SliceThickness": 2.5}
    whole = {"StudyInstanceUID": "1.2.4", "SeriesInstanceUID": "1.2.5", "SOPClassUID": EnhancedCTImageStorage}
    write_series(tmp_path / "in" / "series", scan, **tags)
    write_enhanced(tmp_path / "in" / "frames" / "all.dcm", scan, **tags | whole)
    rows = rows_of(run, tmp_path / "in", "--out", tmp_path / "out")
    assert (len(rows), len({(row["ball"], row["measured_in"]) for row in rows})) == (3, 1)

    mask = nibabel.load(tmp_path / "out" / "turned_mask.nii.gz")
    assert (mask.shape, mask.affine.tolist()) == (turned.shape, turned.affine.tolist())
    assert dice(mask.get_fdata() == 7, turned.get_fdata() > 200) > 0.7
    assert float(rows[0]["ball"]) == pytest.approx(np.sum(mask.get_fdata() == 7) / 1000)
    (tmp_path / "labels.csv").write_text("folder,mask\nin/series,out/series_mask.dcm\nin/frames,out/all_mask.dcm")
    assert json.loads(in_process("evaluate", run, tmp_path, "--json", "--patient-column", "none").out)["dice"] == 1

    in_process("export", run)
    model = api.load_model(run)
    (maps,) = onnxruntime.InferenceSession(run / "model.onnx").run(
        None, {"pixels": model.pictures(tmp_path / "in/series")}
    )
    enlarged = torch.nn.functional.interpolate(torch.from_numpy(maps), (20, 24), mode="bilinear")[::, 0].numpy() >= 0.5
    assert np.sum(enlarged[::-1] != model.predict([tmp_path / "in/series"])[0][0]) <= 2
    assert dice(enlarged[::-1], inside) > 0.7


def test_a_case_has_one_answer_and_a_series_that_can_have_no_seg_has_nifti(on_volumes, tmp_path):
    scan, inside = scan_and_mask(98)
    for channel, values in enumerate([scan, -scan]):
        write_nifti(tmp_path / "in" / f"case_7_000{channel}.nii", values)
    write_series(tmp_path / "in" / "series", scan)
    printed = in_process("predict", on_volumes[0], tmp_path / "in", "--out", tmp_path / "out")
    assert ("1 further channels" in printed.err, "has no FrameOfReferenceUID" in printed.err) == (True, True)
    masks = sorted((tmp_path / "out").iterdir())
    assert [mask.name for mask in masks] == ["case_7_0000_mask.nii.gz", "series_mask.nii.gz"]
    first, second = (nibabel.load(mask).get_fdata().T == 7 for mask in masks)
    assert np.array_equal(first, second)
    assert dice(first, inside) > 0.7
