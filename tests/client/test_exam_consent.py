"""What a node's operator and its cap make of exams."""

import hashlib
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from dicoms import write_dicom
from dopafed_client.boundary.cohort import load_cohort
from dopafed_client.boundary.faults import Presence
from dopafed_client.boundary.file_list import FileList
from dopafed_client.home.pool import PoolFolder
from dopafed_common.data.example_types import EXAM
from dopafed_common.data.instances import Files, mosaic
from dopafed_common.data.records import Exam
from dopafed_common.display import silent
from dopafed_common.errors import UserError
from dopafed_common.inputs.kinds import Pixels
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.stages.design import PoolPin, pool_hash
from lone_node import LoneNode, write_table
from scans import phantom, write_export, write_nifti

BY_EXAM = {"model__per": "exam", "privacy__unit": "exam"}
LUMPS = {"classes": ["clear", "lump"], "model__per": "volume"}
ROWS = "1.png,x,e1", "2.png,x,e1", "3.png,y,e2"


@pytest.fixture
def node(tmp_path):
    return LoneNode(tmp_path / "home")


def approved(node):
    (path,) = sorted(node.folder.glob("node/file-lists/*"), key=lambda path: path.stat().st_mtime_ns)[-1:]
    return FileList.read(path.read_bytes(), "The list")


def test_a_cap_by_exam_or_image_takes_only_studies_that_have_a_bound_in_its_unit(node, tmp_path):
    exams, images = (write_table(tmp_path / name, *ROWS, header="file,label,exam") for name in ("exams", "images"))
    assert "--unit exam" in node.add(exams, "--per", "exam", status=2).err
    assert "Each exam has a budget of ε = 10" in node.add(exams, "--unit", "exam").out
    node.add(images, "--unit", "image")
    assert "is by exam, and this study has no bound" in node.approve(exams, status=2, privacy__unit="image").err
    assert "is by image, and this study has no bound" in node.approve(images, status=2, **BY_EXAM).err
    node.approve(exams, **BY_EXAM)
    assert [len(file.parts) for file in approved(node).files] == [2, 0]
    with pytest.raises(UserError, match='should be "patient" or "exam"'):
        node.propose(model__per="exam", privacy__unit="image")


def test_a_cap_by_exam_charges_a_study_by_patient_for_changing_the_patient(node, tmp_path):
    data = write_table(tmp_path / "data", "1.png,x,p", "2.png,y,q")
    assert "which images make an exam" in node.add(data, "--unit", "exam", status=2).err
    node.add(data, "--unit", "exam", "--exam-column", "none")
    node.approve(data)
    assert node.charged()["data"] > 6


def test_the_images_of_an_exam_do_not_start_afresh_under_another_name(node, tmp_path):
    exams = write_table(tmp_path / "exams", *ROWS, header="file,label,exam")
    write_nifti(exams / "scan.nii", phantom())
    node.add(write_table(exams, *ROWS, "scan.nii,y,e3", header="file,label,exam"), "--unit", "exam")
    node.approve(exams, **BY_EXAM)
    (tmp_path / "one").mkdir()
    shutil.copy(exams / "2.png", tmp_path / "one")
    write_nifti(tmp_path / "turned" / "scan.nii.gz", phantom(), "RAS")
    for name, file in (("one", "2.png"), ("turned", "scan.nii.gz")):
        data = write_table(tmp_path / name, f"{file},x", header="file,label")
        assert "It shares 1 exam with exams" in node.add(data, "--unit", "exam").out


def test_a_broken_exam_is_skipped_whole_and_changes_no_other(node, tmp_path):
    export = write_export(tmp_path / "export", exams=3)
    node.add(export)
    terms = node.propose(**LUMPS).terms
    node.approve(export, **LUMPS)
    files = approved(node)

    def inputs():
        cohort = load_cohort(files, InputReader(terms.model.input, Machine()), "patient", silent, Presence(files))
        return {
            name: cohort.inputs[group].numpy() for name, group in zip(cohort.identities, cohort.groups, strict=True)
        }

    before = inputs()
    shutil.copy(export / "DICOM/PA0/ST0/SE1/IM0", export / "DICOM/PA0/ST0/SE1/new")  # Not among the approved files.
    shutil.copy(export / "DICOM/PA1/ST0/SE2/IM0", export / "DICOM/PA1/ST0/SE2/IM1")
    after = inputs()
    assert (list(before), list(after)) == (["K0", "K1", "K2"], ["K0", "K2"])
    assert all(np.array_equal(after[name], before[name]) for name in after)

    node.update(export)
    assert node.approve(export, **LUMPS).err.count("has repeated slices") == 2
    files = approved(node)
    assert list(inputs()) == ["K2"]
    node.approve(export, "--series-alias", "Lunge*=lung", **LUMPS, model__series={"description": "lung"})
    files = approved(node)
    assert [len(file.parts) for file in files.files] == [7, 6, 6]
    assert list(inputs()) == ["K1", "K2"]


def test_the_review_says_what_is_read(node, tmp_path):
    node.add(write_export(tmp_path / "export", exams=2))
    node.propose(**LUMPS, model__series={"modality": "CT", "body_part": "chest"})
    review = node.command("review").out
    assert "each exam's volumes together" in review
    assert "DICOM series: modality 'CT', body part 'chest'" in review


def test_findings_in_rows_need_the_operators_word_where_ids_come_from_the_files(node, tmp_path):
    data = write_table(tmp_path / "data", "1.png,x", "1.png,y", "2.png,y", header="file,label")
    assert "--multi-label" in node.add(data, status=2).err
    node.add(data, "--multi-label", "--unit", "image")
    node.approve(data, multi_label=True, privacy__unit="image")
    assert [file.label for file in approved(node).files] == ["11", "01"]


def write_pictures(folder, table=None, **files):
    """`files` has the DICOM tags of each path."""
    for path, tags in files.items():
        write_dicom(
            folder / path, np.random.default_rng([*path.encode()]).integers(256, size=(8, 8), dtype="u1"), **tags
        )
    if table:
        (folder / "labels.csv").write_text(table)
    return folder


def tags(patient, study, accession=""):
    return {"PatientID": patient, "StudyInstanceUID": f"1.2.{study}", "AccessionNumber": accession}


def groups(node, data):
    files = approved(node).files
    return sorted([os.path.relpath(part.path, data) for part in file.parts or [file]] for file in files)


@pytest.mark.parametrize("table", ["accession,label\n100,x", "accession,label,patient\n100,x,A", "folder,label\nall,x"])
def test_no_row_takes_the_files_of_several_patients(node, tmp_path, table):
    data = write_pictures(tmp_path / "data", table, **{"all/a": tags("A", 1, "100")})
    node.add(data)
    write_pictures(data, **{"all/b": tags("B", 2, "100")})
    assert "line 2: " in node.update(data, status=2).err
    assert "line 2: " in LoneNode(tmp_path / "other").add(data, status=2).err


def test_a_columns_name_says_which_dicom_number_it_holds(node, tmp_path):
    files = {"11/a": tags("11", 1, "12"), "12/a": tags("12", 2, "11")}
    data = write_pictures(tmp_path / "data", "PatientID,label\n11,x\n12,y", **files)
    node.add(data)
    node.approve(data, model__per="exam")
    assert [(Path(file.path).parent.name, file.label) for file in approved(node).files] == [("11", 0), ("12", 1)]
    write_pictures(data, "exam,label\n11,x\n12,y")
    assert "or the accession number; give its path" in node.update(data, "--new-layout", status=2).err


def test_one_exam_with_an_id_changes_no_exam_without_one(node, tmp_path):
    data = write_pictures(tmp_path / "data", **{"x/1": tags("", 1), "y/2": tags("", 2)})
    node.add(data, "--unit", "exam")
    write_pictures(data, **{"x/3": tags("K7", 3), "x/4": tags("", 3)})
    assert "--patient-column none" in node.update(data, status=2).err
    node.update(data, "--patient-column", "none")
    node.approve(data, **BY_EXAM)
    assert groups(node, data) == [["x/1"], ["x/3", "x/4"], ["y/2"]]


def test_all_that_lies_below_an_exams_folder_is_one_unit(node, tmp_path):
    data = write_pictures(tmp_path / "data", **{"x/e1/left/1": {}, "x/e1/right/1": {}})
    for seed, name in enumerate(("t1", "t2")):
        write_nifti(data / "y" / "e2" / f"{name}.nii", phantom(seed))
    node.add(data, "--unit", "exam")
    node.approve(data, **BY_EXAM)
    assert groups(node, data) == [["x/e1/left/1", "x/e1/right/1"], ["y/e2/t1.nii", "y/e2/t2.nii"]]


def test_an_exams_rows_stay_together_or_are_skipped_together(node, tmp_path):
    rows, header = ("1.png,x,e1", "2.png,x,E1", "3.png,y,e2", "4.png,z,e2"), "file,label,exam"
    node.add(
        data := write_table(tmp_path / "data", *(f"{row},p" for row in rows), "5.png,x,,q", header=f"{header},patient")
    )
    told = node.approve(data, model__per="exam").err
    assert ("5.png has no exam" in told, "the labels 'y' and 'z'" in told) == (True, True)
    assert groups(node, data) == [["1.png", "2.png"]]
    write_table(data, "1.png,x,e1,p", "1.png,x,e2,p", header=f"{header},patient")
    assert "give it another exam" in node.update(data, status=2).err


def test_a_picture_in_two_exams_stops_a_cap_by_exam(node, tmp_path):
    data = write_table(tmp_path / "data", *ROWS, "4.png,y,e2", header="file,label,exam")
    shutil.copy(data / "1.png", data / "3.png")
    assert "have the same image, in '1.png' and '3.png'" in node.add(data, "--unit", "exam", status=2).err


def test_a_large_exam_is_held_only_as_far_as_it_is_used(tmp_path):
    data = write_table(tmp_path, *(f"{number}.png,x,p" for number in range(64)))
    exam, reader = Exam("e", tuple(sorted(data.glob("*.png")))), InputReader(Pixels(512, None, per=EXAM), Machine())
    tracemalloc.start()
    (whole,) = reader.read([exam])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * whole.nbytes
    assert np.array_equal(whole, mosaic([view.pixels for view in EXAM.instances(Files(exam), None, 512)]))


def test_the_server_cannot_replace_public_images_that_are_complete(tmp_path):
    contents = [bytes([number]) * 4 for number in range(65, 95)]
    pin = PoolPin(images=30, size=120, sha256=pool_hash(hashlib.sha256(one).hexdigest() for one in contents))
    pool = PoolFolder(tmp_path / "pool", pin)
    assert pool.add(0, [4] * 30, b"".join(contents)) == pool.add(30, [1], b"x") == pool.add(0, [1], b"x") == 30
    assert [path.read_bytes() for path in pool.verified()] == contents
