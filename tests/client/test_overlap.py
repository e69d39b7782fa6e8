"""The warning that a server's public images include a hospital's own."""

import shutil

import numpy as np
import pytest
from PIL import Image

from dicoms import write_dicom
from dopafed.simulation.demo import write_cells
from dopafed_client.boundary.file_list import ApprovedFile, FileList, Part
from dopafed_client.boundary.overlap import own_images_check
from dopafed_common.data.files import content_hash
from dopafed_common.data.records import Exam
from dopafed_common.display import silent
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.study.plan import Plan
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.own_images import VotingPool
from hand_made import make_voting_study
from scans import phantom, write_nifti, write_series
from tiny_default import take_as_default
from unpaced import prepare_unpaced

COUNT, KEY = 12, bytes(32)


def approved(sources):
    files = []
    for number, source in enumerate(sources):
        path, parts = str(source), ()
        if isinstance(source, Exam):
            path, parts = source.name, tuple(Part(str(file), content_hash(file), "") for file in source.files)
        files.append(ApprovedFile(path=path, sha256=content_hash(source), label=0, patient=str(number), parts=parts))
    return FileList(files=files)


def sent(sources, **model):
    """Return the study's model, and the pool that a server makes of these examples."""
    plan = Plan().changed({"classes": ["a", "b"], "model.name": "cnn", "model.image_size": 32})
    plan = plan.changed({f"model.{key}": value for key, value in model.items()})
    pool = VotingPool.chosen(sources, [content_hash(source) for source in sources], 100, plan.model)
    return model_spec(plan, 0, Machine()), pool


def warning(own, public, caplog, **model):
    spec, pool = sent(public, **model)
    caplog.clear()
    own_images_check(pool.paths, spec.input, silent)(approved(own))
    return "".join(message for message in caplog.messages if "public images" in message)


def cells(folder, seed):
    return sorted((write_cells(folder, COUNT, 1, seed=seed) / "images").iterdir())


@pytest.mark.parametrize("bfloat16", [False, True])
def test_copies_are_found_in_either_precision_and_change_no_vote(
    bfloat16, tiny_backbone, tmp_path, monkeypatch, caplog
):
    take_as_default(tiny_backbone, monkeypatch, bfloat16)
    own, public = cells(tmp_path / "own", 1), cells(tmp_path / "public", 2)
    for path, suffix in zip(own[3:], (".png", ".bmp", ".tiff", ".webp"), strict=False):
        public.append(tmp_path / f"copy{suffix}")
        Image.open(path).save(public[-1], lossless=True)
    spec, pool = sent(public, name=str(tiny_backbone))
    terms = make_voting_study(len(public), spec, teachers=3)[0].terms
    quick, exact = (InputReader(spec.input, Machine(), quick=quick).read(own[:1]) for quick in (True, False))
    assert np.array_equal(quick, exact) != bfloat16

    def votes():
        walk = prepare_unpaced(approved(own), pool.paths, terms, KEY, Machine(), silent)["voting"]
        return np.concatenate(list(walk.vectors(np.arange(walk.size))))

    warned = votes()
    assert f"include 4 of this hospital's own, such as {own[3]}." in caplog.text
    monkeypatch.setattr("dopafed_client.boundary.overlap._report_own_images", lambda *_: None)
    assert np.array_equal(votes(), warned)


@pytest.mark.parametrize("window", [None, {"centre": 40, "width": 4000}])
def test_a_dicom_image_is_found_after_the_server_has_rounded_it_to_a_png(window, tmp_path, caplog):
    tags = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": 0, "WindowCenter": 0, "WindowWidth": 3000}
    images = [write_dicom(tmp_path / f"{n}.dcm", phantom(n, (1, 70, 90))[0] * 3, **tags) for n in range(2 * COUNT)]
    assert not warning(images[:COUNT], images[COUNT:], caplog, ct_window=window)
    assert "include 2 of" in warning(images[: COUNT + 2], images[COUNT:], caplog, ct_window=window)


@pytest.mark.parametrize("per", ["exam", "volume"])
def test_a_volume_is_found_by_its_views_in_another_format(per, tmp_path, caplog):
    scans = [phantom(n) + np.random.default_rng(n).integers(400, size=(12, 20, 1), dtype=np.int16) for n in range(14)]
    own = [Exam(f"exam {n}", tuple(sorted(write_series(tmp_path / str(n), scans[n])))) for n in range(3)]
    public = [write_nifti(tmp_path / f"{n}.nii", scan) for n, scan in enumerate(scans)]
    assert not warning(own, public[3:], caplog, per=per)
    assert "include 1 of this hospital's own, such as exam 2." in warning(own, public[2:], caplog, per=per)


def test_an_exam_is_found_by_one_of_its_images(tmp_path, caplog):
    own, public = cells(tmp_path / "own", 1), cells(tmp_path / "public", 2)
    exams = [Exam("first", tuple(own[:6])), Exam("second", tuple(own[6:]))]
    mixed = Exam("mixed", (own[8], public[0]))
    assert "include 1 of this hospital's own, such as second." in warning(exams, [mixed, *public], caplog, per="exam")


def test_blank_and_unreadable_images_are_no_copies_and_stop_nothing(tmp_path, caplog):
    own, public = cells(tmp_path / "own", 1), cells(tmp_path / "public", 2)
    Image.new("L", (20, 20)).save(own[0])
    own[1].write_bytes(b"not an image")
    shutil.copy(own[0], public[0])
    assert not warning(own, public, caplog)
    assert not warning([], public, caplog)
    own_images_check(public[:1], sent(public)[0].input, silent)(approved(own))
    assert "public images" not in caplog.text
