"""What a node's operator and its cap make of exams."""

import shutil

import numpy as np
import pytest

from dopafed_client.boundary.cohort import load_cohort
from dopafed_client.boundary.file_list import FileList
from dopafed_client.boundary.presence import Presence
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.progress import silent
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
    assert "2 exams, capped at ε = 10 and δ = 0.0001 by exam" in node.add(exams, "--per", "exam").out
    node.add(images)
    assert "is by exam, and this study has no bound" in node.approve(exams, status=2, privacy__unit="image").err
    assert "is by image, and this study has no bound" in node.approve(images, status=2, **BY_EXAM).err
    node.approve(exams, **BY_EXAM)
    assert [len(file.parts) for file in approved(node).files] == [2, 0]
    with pytest.raises(UserError, match='should be "patient" or "exam"'):
        node.propose(model__per="exam", privacy__unit="image")


def test_a_cap_by_exam_charges_a_study_by_patient_for_changing_the_patient(node, tmp_path):
    data = write_table(tmp_path / "data", "1.png,x,p", "2.png,y,q")
    node.add(data, "--unit", "exam")
    assert float(node.approve(data).out.partition("ε = ")[2].split()[0]) > 6


def test_the_images_of_an_exam_do_not_start_afresh_under_another_name(node, tmp_path):
    exams = write_table(tmp_path / "exams", *ROWS, header="file,label,exam")
    write_nifti(exams / "scan.nii", phantom())
    node.add(write_table(exams, *ROWS, "scan.nii,y,e3", header="file,label,exam"))
    node.approve(exams, **BY_EXAM)
    (tmp_path / "one").mkdir()
    shutil.copy(exams / "2.png", tmp_path / "one")
    assert (
        "have been in a study" in node.add(write_table(tmp_path / "one", "2.png,x", header="file,label"), status=2).err
    )
    write_nifti(tmp_path / "turned" / "scan.nii.gz", phantom(), "RAS")
    turned = write_table(tmp_path / "turned", "scan.nii.gz,x", header="file,label")
    assert "have been in a study" in node.add(turned, status=2).err


def test_a_broken_exam_is_skipped_whole_and_changes_no_other(node, tmp_path):
    export = write_export(tmp_path / "export", exams=3)
    node.add(export)
    terms = node.propose(**LUMPS).terms
    node.approve(export, **LUMPS)
    files = approved(node)

    def inputs():
        cohort = load_cohort(files, terms.model.input, "patient", Machine(), silent, Presence(files))
        return {
            name: cohort.inputs[group].numpy() for name, group in zip(cohort.identities, cohort.groups, strict=True)
        }

    before = inputs()
    shutil.copy(export / "DICOM/PA0/ST0/SE1/IM0", export / "DICOM/PA0/ST0/SE1/new")  # Not among the approved files.
    shutil.copy(export / "DICOM/PA1/ST0/SE2/IM0", export / "DICOM/PA1/ST0/SE2/IM1")
    after = inputs()
    assert (list(before), list(after)) == (["K0", "K1", "K2"], ["K0", "K2"])
    assert all(np.array_equal(after[name], before[name]) for name in after)

    told = node.approve(export, **LUMPS).err
    assert (told.count("has repeated slices"), [file.patient for file in approved(node).files]) == (2, ["K2"])
    node.approve(export, "--series-alias", "Lunge*=lung", **LUMPS, model__series={"description": "lung"})
    assert [(file.patient, len(file.parts)) for file in approved(node).files] == [("K1", 6), ("K2", 6)]


def test_the_review_says_what_is_read(node, tmp_path):
    node.add(write_export(tmp_path / "export", exams=2))
    node.propose(**LUMPS, model__series={"modality": "CT", "body_part": "chest"})
    review = node.command("review").out
    assert "each exam's volumes together" in review
    assert "DICOM series: modality 'CT', body part 'chest'" in review


def test_findings_in_rows_need_the_operators_word_where_ids_come_from_the_files(node, tmp_path):
    data = write_table(tmp_path / "data", "1.png,x", "1.png,y", "2.png,y", header="file,label")
    assert "--multi-label" in node.add(data, status=2).err
    node.add(data, "--multi-label")
    node.approve(data, multi_label=True, privacy__unit="image")
    assert [file.label for file in approved(node).files] == ["11", "01"]
