"""Datasets laid out as public sets and PACS exports are. None may be misread in silence."""

import json

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate

from dicoms import table, write_dicom
from dopafed import UserError, load_image
from lone_node import write_table
from programs import in_process
from scans import write_export


def pictures(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(256, size=(8, 8), dtype=np.uint8)).save(folder / name)
    return folder


def dicom(path, **tags):
    return write_dicom(
        path, np.random.default_rng(list(str(path).encode())).integers(256, size=(8, 8), dtype=np.uint8), **tags
    )


def check(data, *flags, status=0):
    report = json.loads(in_process("data", "check", data, "--json", *flags, status=status).out)
    return report | {"notes": " ".join(report["notes"]), "problems": " ".join(report["problems"])}


def counts(report):
    return report["images"], report["exams"], report["patients"], report["classes"]


@pytest.mark.parametrize(
    "mask", ["a/1 (1)_mask.png", "a/1_mask_2.png", "a/masks/1.png", "a/1-seg.png", "Ground Truth/1.png"]
)
def test_a_mask_is_no_image(tmp_path, mask):
    report = check(pictures(tmp_path, "a/1.png", "b/segment2.png", "b/unmasked.png", mask))
    assert (report["classes"], report["left_out"]) == ({"a": 1, "b": 2}, {"masks": 1})


def test_a_row_means_the_image_and_not_its_mask_unless_it_says_so(tmp_path):
    pictures(tmp_path, "images/1.png", "masks/1.png", "masks/2.png")
    report = check(write_table(tmp_path, "1,a", "masks/2,b", header="file,label"))
    assert report["images"] == 2
    assert "Line 3 names '2.png', so it is used, though it looks like one of the masks" in report["notes"]


@pytest.mark.parametrize(
    ("folder", "words"), [("train_images", "a split"), ("patient0007", "a patient"), ("images", "a place for images")]
)
def test_a_folder_that_is_no_class_is_refused_until_the_owner_says_that_it_is(tmp_path, folder, words):
    report = check(pictures(tmp_path, f"{folder}/1.png", "other/2.png"), status=2)
    assert f"{folder!r} looks like {words}" in report["problems"]
    assert report["classes"] == {}
    assert check(tmp_path, "--label-column", "none")["classes"] == {folder: 1, "other": 1}


def test_folders_of_dicom_patients_and_of_body_parts_are_noticed(tmp_path):
    dicom(tmp_path / "pacs" / "K12" / "1", PatientID="K12")
    assert "'K12' looks like a patient" in check(tmp_path / "pacs", status=2)["problems"]
    assert "body parts" in check(pictures(tmp_path / "parts", "XR_HAND/1.png", "XR_ELBOW/2.png"))["notes"]


def test_a_table_beside_the_folders_is_never_passed_over_in_silence(tmp_path):
    pictures(tmp_path, "first/a.png", "first/b.png", "second/c.png")
    (tmp_path / "grades.csv").write_text("id_code,diagnosis\na,0\nb,1\nc,1\n")
    assert "grades.csv gives several labels" in check(tmp_path, status=2)["problems"]
    assert check(tmp_path / "grades.csv")["classes"] == {"0": 1, "1": 2}
    (tmp_path / "grades.csv").write_text("id_code,diagnosis\na,0\nb,0\nc,1\n")
    assert "If the labels are in grades.csv" in check(tmp_path)["notes"]


@pytest.mark.parametrize("column", ["patient_code", "lesion_id", "Case No."])
def test_an_unused_id_column_is_named_with_its_option(tmp_path, column):
    write_table(tmp_path, "1.png,a,K", "2.png,a,K", "3.png,b,L", header=f"file,label,{column}")
    assert f"--patient-column {column!r}" in check(tmp_path)["notes"]
    report = check(tmp_path, "--patient-column", column)
    assert (report["patients"], "looks like a patient id" in report["notes"]) == (2, False)


@pytest.mark.parametrize(
    "names",
    [
        ("a/patient01/1.png", "a/patient01/2.png", "b/patient02/1.png"),
        ("a/7_left.png", "a/7_right.png", "b/8_left.png"),
    ],
)
def test_an_id_in_the_path_is_named_with_a_pattern_that_works(tmp_path, names):
    pattern = check(pictures(tmp_path, *names))["notes"].partition("--patient-pattern '")[2].partition("'")[0]
    assert check(tmp_path, "--patient-pattern", pattern)["patients"] == 2


def test_dicom_fields_that_tell_patients_apart_are_noticed(tmp_path):
    for number, name in enumerate("AAB"):
        dicom(tmp_path / "names" / "a" / str(number), PatientName=name)
        dicom(tmp_path / "visits" / str(number), PatientID=name)
    assert "--patient-field PatientName" in check(tmp_path / "names")["notes"]
    assert check(tmp_path / "names", "--patient-field", "PatientName")["patients"] == 2
    visits = write_table(tmp_path / "visits", "0,a,V1", "1,a,V2", "2,b,V3")
    assert "'V1' and 'V2' have one DICOM PatientID" in check(visits, status=2)["problems"]
    assert check(visits, "--patient-field", "PatientID")["patients"] == 2


def test_unused_splits_and_files_are_named(tmp_path):
    pictures(tmp_path, "3.png", "4.png")
    write_table(
        tmp_path, "1.png,a,Training,3.png,1", "2.png,b,test,4.png,0", header="file,label,usage,side view,is_train"
    )
    for words in ("--split-column 'usage'", "--file-column 'file,side view'", "'is_train' may hold splits"):
        assert words in check(tmp_path)["notes"]
    assert counts(check(tmp_path, "--file-column", "file,side view"))[:2] == (4, 2)


def test_rows_that_agree_are_one_and_findings_add_up(tmp_path):
    write_table(tmp_path, "1.png,3,A", "1.png,9,a", "2.png,,b", header="file,x,Target")
    assert counts(check(tmp_path)) == (2, None, None, {"A": 1, "b": 1})
    write_table(tmp_path, "1.png,Mass", "1.png,Oedema", "2.png,No finding", "2.png,Mass", header="file,class_name")
    assert "lines 2 and 3" in check(tmp_path, status=2)["problems"]
    assert counts(check(tmp_path, "--multi-label")) == (2, None, None, {"Mass": 2, "Oedema": 1})


def test_an_exam_comes_from_a_column_a_folder_or_several_files_in_a_row(tmp_path):
    pictures(tmp_path, "x/e1/l.png", "x/e1/r.png", "x/e2/l2.png", "x/e2/l2_mask.png")
    tables = {
        "file,exam,label": ["e1/l,1,a", "r,1,a", "l2,2,b"],
        "path,label": ["x/e1/,a", "X\\E2,b"],
        "exam,label": ["e1,a", "e2,b"],
        "ID,Left-Fundus,Right-Fundus,a,b": ["1,e1/l,r,1,0", "2,l2,,0,1"],
    }
    for header, rows in tables.items():
        write_table(tmp_path, *rows, header=header)
        assert counts(check(tmp_path, "--per", "exam")) == (3, 2, None, {"a": 1, "b": 1}), header
        assert counts(check(tmp_path, "--per", "image")) == (3, None, None, {"a": 2, "b": 1}), header
    assert "can protect only single exams" in check(tmp_path)["notes"]


def test_an_exam_has_one_label_one_patient_and_all_its_findings(tmp_path):
    write_table(tmp_path, "1.png,a,p,1", "2.png,b,p,1", "3.png,a,q,1", header="file,label,patient,exam")
    assert "has images with the labels 'a' and 'b'" in check(tmp_path, "--per", "exam", status=2)["problems"]
    assert counts(check(tmp_path, "--per", "exam", "--multi-label")) == (3, 2, 2, {"a": 2, "b": 1})
    write_table(tmp_path, "1.png,a,p", "2.png,b,p")
    assert "nothing says which images make an exam" in check(tmp_path, "--per", "exam", status=2)["problems"]
    assert check(tmp_path, "--per", "exam", "--exam-column", "none")["exams"] == 2


@pytest.mark.parametrize(
    ("column", "key"),
    [("Accession No", "10{}"), ("StudyInstanceUID", "1.2.{next}"), ("folder", "DICOM/PA{}"), ("id", "10{}")],
)
def test_a_pacs_export_is_keyed_by_accession_study_or_folder(tmp_path, column, key):
    export = write_export(tmp_path / "export", exams=2)
    write_table(export, *([key.format(n, next=n + 1), "ab"[n]] for n in range(2)), header=f"{column},label")
    report = check(export, "--contact-sheet", tmp_path / "sheet.png")
    assert (*counts(report), report["per"]) == (20, 2, 2, {"a": 1, "b": 1}, "volume")
    assert report["left_out"] == {"localizers": 2, "reports": 2}
    assert "CT THORAX 'Lunge 1.0 B70' (12 files)" in report["notes"]
    assert np.asarray(Image.open(tmp_path / "sheet.png"))[40:250, 10:230].std() > 30


def test_a_study_chooses_series_by_names_that_a_hospital_maps(tmp_path):
    export, wanted = (
        write_export(tmp_path, exams=2),
        ("--modality", "ct", "--body-part", "chest", "--series", "lung|pulm*"),
    )
    assert "lists no images" in check(export, *wanted, status=2)["problems"]
    report = check(export, *wanted, "--series-alias", "thorax=chest", "--series-alias", "Lunge*=lung")
    assert (report["images"], report["exams"], report["left_out"]["other series"]) == (12, 2, 8)


def test_the_row_or_the_column_that_decides_a_guess_is_named(tmp_path):
    write_table(tmp_path, "1.png,1,0", "2.png,0,1", "3.png,0,0", header="image,MEL,NV")
    assert "line 4 alone makes the data multi-label" in check(tmp_path)["notes"]
    for name in ("male", "smoker"):
        write_table(tmp_path, "1.png,1,1,0", "2.png,0,0,1", "3.png,1,0,1", header=f"image,{name},MEL,NV")
        assert f"The column {name!r}" in check(tmp_path)["notes"]
        assert "--finding-columns 'MEL,NV'" in check(tmp_path)["notes"]
    write_table(tmp_path, "1.png,1,0,", "2.png,0,1,x", "3.png,1,1,", header="image,MEL,NV,checked")
    assert "'checked' is read as a class only because of line 3" in check(tmp_path)["notes"]


@pytest.mark.parametrize("cells", [("a", "NaN"), ("a", "N/A"), ("['a']", "nan"), ("['a']", "['null']")])
def test_a_word_for_missing_is_no_label(tmp_path, cells):
    report = check(write_table(tmp_path, ["1.png", cells[0]], ["2.png", cells[1]], header="file,label"), status=2)
    assert "line 3: '2.png' has no label" in report["problems"]
    assert report["classes"] == {"a": 1}


def test_a_header_that_is_wrong_is_read_as_viewers_read_it_or_named(tmp_path):
    colours = np.full((16, 16, 3), (200, 40, 90), np.uint8)
    stream = bytes(imagecodecs.jpeg8_encode(colours, level=98, subsampling="444"))
    adobe = b"\xff\xd8\xff\xee\x00\x0eAdobe\x00d\x00\x00\x00\x00\x01" + stream[stream.index(b"\xff\xdb") :]
    dataset = dcmread(write_dicom(tmp_path / "jpeg", colours, uid.JPEGBaseline8Bit))
    dataset.PixelData = encapsulate([adobe])
    dataset.save_as(tmp_path / "jpeg")
    assert np.abs(load_image(tmp_path / "jpeg") - colours / 255).max() < 0.02

    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    assert load_image(write_dicom(tmp_path / "table", ramp, VOILUTSequence=table(range(4096)))).max() == 1
    plain = write_dicom(tmp_path / "window", ramp, WindowCenter="1000.5", WindowWidth=900)
    (tmp_path / "comma").write_bytes(plain.read_bytes().replace(b"1000.5", b"1000,5"))
    assert np.array_equal(load_image(tmp_path / "comma"), load_image(plain))
    (tmp_path / "word").write_bytes(plain.read_bytes().replace(b"1000.5", b"middle"))
    with pytest.raises(UserError, match="'middle' as its WindowCenter"):
        load_image(tmp_path / "word")


@pytest.mark.parametrize("centre", [-300, 30_000])
def test_a_picture_that_is_nearly_black_or_white_gets_a_note(tmp_path, centre):
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    write_dicom(
        tmp_path / "a" / "faint",
        ramp // 64 if centre < 0 else ramp,
        WindowCenter=centre,
        WindowWidth=700 if centre < 0 else 60_000,
    )
    write_dicom(tmp_path / "a" / "sound", ramp)
    assert f"can cause: {tmp_path / 'a' / 'faint'}." in check(tmp_path)["notes"]
