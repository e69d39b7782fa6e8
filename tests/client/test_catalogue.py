"""`node add` and `node update` settle all that is messy about a dataset, or stop and name the option."""

import json
import os
import shutil
import tarfile
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import dopafed
from dicoms import write_dicom
from dopafed_client.boundary.entries import Closing
from dopafed_client.catalogue import reading
from lone_node import LoneNode, write_patients, write_table
from programs import in_process

ROWS = "1.png,x,p", "2.png,y,q"
BY_IMAGE = "--unit", "image"


@pytest.fixture
def node(tmp_path):
    return LoneNode(tmp_path / "home")


@pytest.fixture
def data(tmp_path):
    return tmp_path / "scans"


def write_images(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng([*name.encode()]).integers(256, size=(8, 8), dtype=np.uint8)
        Image.fromarray(np.uint8(255 * (pixels > 128)) if "mask" in name else pixels).save(folder / name)
    return folder


def write_scan(path, **tags):
    write_dicom(path, np.random.default_rng([*path.name.encode()]).integers(256, size=(8, 8), dtype=np.uint8), **tags)


def holders(folder, text):
    return [path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_adding_shows_what_was_read(node, data):
    write_images(data, "1.png", "2.png", "3.png")
    table = "Export\nImage;Diagnosis;MRN;Set\n1.png;Ödem;p;train\n2.png;y;q;train\n3.png;y;r;test\n"
    (data / "labels.csv").write_text(table, "cp1252")
    said = node.add(data).out
    for words in (
        "Windows-1252 text, separated by semicolons, with its header in line 2",
        "Patients come from the column 'MRN'",
        "Splits come from the column 'Set'",
        "Labels: y 2, Ödem 1",
        "Added scans: 3 images of 3 patients",
    ):
        assert words in said


@pytest.mark.parametrize("is_update", [False, True], ids=["add", "update"])
@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("3.png,,r", "has no label"),
        ("3.png,x,", "has no patient"),
        ("3.png,x,r,more", "more cells"),
        ("gone.jpg,x,r", "there is no file 'gone.jpg'"),
        ("report,x,r", "report is not a PNG"),
        ("1.png,x,r", "give it another patient"),
        ("3.png,x|y,r", "--multi-label or --single-label"),
        ("3.png,x,P", "'P' and 'p'"),
    ],
)
def test_a_bad_record_stops_the_reading_and_leaves_no_entry(node, data, row, words, is_update):
    write_table(data, *ROWS)
    if is_update:
        node.add(data)
    (data / "report").write_text("a report")
    write_table(data, *ROWS, row)
    before = node.statement()["entries"]
    assert words in (node.update if is_update else node.add)(data, status=2).err
    assert node.statement()["entries"] == before


@pytest.mark.parametrize(
    ("header", "rows", "words"),
    [
        ("file,label,patient,dataset", ["1.png,x,p,kaggle", "2.png,y,q,train"], "--split-column none"),
        ("file,patient,x,y", ["1.png,p,1,", "2.png,q,,", "3.png,r,0,1", "4.png,s,1,1"], "has only empty cells"),
        ("file,patient,x,y,z", ["1.png,p,1,0,", "2.png,q,0,1,", "3.png,r,0,0,1"], "only because of line 4"),
        ("file,patient,x,y", ["1.png,p,1,", "2.png,q,1,", "3.png,r,,1", "4.png,r,,1"], "only because of line"),
        ("file,label,patient", ["a/1.png,x,p", "b/1.png,x,q", "1,y,r"], "could mean"),
    ],
)
def test_where_one_record_would_tip_a_choice_the_reading_stops(node, data, header, rows, words):
    assert words in node.add(write_table(data, *rows, header=header), status=2).err


def test_a_later_row_that_looks_like_a_header_does_not_swallow_the_earlier_ones(node, data):
    write_images(data, "1.png", "2.png", "3.png")
    (data / "labels.csv").write_text("file,a,b\n1.png,1,0\nimage,label,b\n2.png,0,1\n3.png,1,0\n")
    assert "Lines 1 and 3 could each be the header" in node.add(data, *BY_IMAGE, status=2).err


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (b'3.png,x,r,"left\n1.png,x,p,\n4.png,x,r,right"\n', "a quote in line 3 runs on into the row of '1.png'"),
        (b"3.png,x,r,gro\xdf\n", "line 3 is not"),
    ],
)
def test_a_note_cannot_swallow_other_rows_or_change_their_encoding(node, data, rows, words):
    header = "file,label,patient,note"
    write_table(data, "1.png,x,p", "3.png,x,r", "4.png,x,r")
    node.add(write_table(data, ["2.png", "y", "q", "Ödem,\n1 cm, left, old"], header=header))
    (data / "labels.csv").write_bytes(f"{header}\n2.png,y,q,Ödem\n".encode() + rows)
    assert words in node.update(data, status=2).err


def test_a_new_file_cannot_take_the_row_of_a_patient_whose_id_is_in_the_file(node, data):
    write_scan(data / "a" / "IM1", PatientID="p")
    node.add(write_table(data, "IM1,x", header="file,label"))
    write_scan(data / "IM1", PatientID="r")
    write_table(data, "IM1,x", "IM1,y", header="file,label")
    assert "is in lines 2 and 3" in node.update(data, status=2).err


def test_one_image_in_another_folder_does_not_move_the_others_between_the_splits(tmp_path):
    def write(data, folder, numbers):
        write_images(data, *(f"{folder}/{kind}/n{number}.png" for number in numbers for kind in ("images", "masks")))
        return data

    flags = "--task", "segmentation", "--patient-pattern", "n[0-9]+"
    data = write(tmp_path / "scans", "external_test", range(1, 9))
    before = json.loads(in_process("data", "check", data, "--json", *flags).out)["splits"]
    assert "--split-column none" in LoneNode(tmp_path / "first").add(data, *flags, status=2).err
    node = LoneNode(tmp_path / "second")
    node.add(data, *flags, "--split-column", "none")

    write(data, "reader_training", [9])
    assert json.loads(in_process("data", "check", data, "--json", *flags).out)["splits"] == before | {"train": 1}
    assert "1 added, 0 changed" in node.update(data).out


def test_one_file_with_an_id_brings_in_no_exam_that_has_lost_a_file(node, data):
    rows, header = [f"{exam}{side}.png,x,e{exam}" for exam in "abc" for side in "lr"], "file,label,exam"
    node.add(write_table(data, *rows, header=header), "--unit", "exam", cap=30)
    for exam in "ab":
        (data / f"{exam}r.png").unlink()
    study = {"model__per": "exam", "privacy__unit": "exam"}
    node.approve(data, **study)
    before = node.frozen()

    write_scan(data / "new.dcm", PatientID="K7")
    (data / "labels.csv").write_text("\n".join([header, *rows, "new.dcm,x,e9"]))
    assert "patients came from nowhere, and would now come from DICOM's PatientID" in node.update(data, status=2).err
    assert "there is no file 'ar.png'" in node.update(data, "--patient-column", "none", status=2).err
    node.approve(data, **study)
    assert node.frozen() == before


def test_a_node_infers_no_weaker_unit(node, data):
    write_table(data, "1.png,x", "2.png,y", header="file,label")
    assert "--unit image" in node.add(data, status=2).err
    assert "Each image has a budget" in node.add(data, *BY_IMAGE).out


def with_pseudonyms(data):
    return write_table(data, *(f"{n}.png,{'xy'[n % 2]},K{n // 5}" for n in range(10)), header="file,label,pseudonym")


def with_nhs_numbers(data):
    rows = [f"{n}.png,{'xy'[n % 2]},v{n},{4010232137 + max(n, 4)}" for n in range(10)]
    return write_table(data, *rows, header="file,label,patient,nhs_number")


def with_one_image_under_five_ids(data):
    write_patients(data, *(f"v{n}" for n in range(10)))
    for number in range(1, 5):
        shutil.copy(data / "0.png", data / f"{number}.png")
    return data


def with_ids_in_the_paths(data):
    return write_table(data, *(f"patient{n // 5}/{n}.png,{'xy'[n % 2]},v{n}" for n in range(10)))


def with_ids_in_the_headers(data):
    for number in range(10):
        write_scan(data / "xy"[number % 2] / str(number), PatientID=f"v{number}", OtherPatientIDs=f"K{number // 5}")
    return data


@pytest.mark.parametrize(
    ("write", "words", "option"),
    [
        (with_pseudonyms, "The column 'pseudonym'", ["--patient-column", "pseudonym"]),
        (with_nhs_numbers, "The column 'nhs_number'", ["--patient-column", "nhs_number"]),
        (with_ids_in_the_paths, "A part of the files' paths", ["--patient-pattern", "(patient[0-9]+)/"]),
        (with_ids_in_the_headers, "DICOM's OtherPatientIDs", None),
        (with_one_image_under_five_ids, "have the same image", None),
    ],
)
def test_one_person_under_several_ids_stops_a_node_and_a_simulation(node, data, tmp_path, write, words, option):
    write(data)
    for flags in ((), BY_IMAGE):
        assert words in node.add(data, *flags, status=2).err
    assert words in in_process("simulate", data, "--out", tmp_path / "run", "--model", "cnn", status=2).err
    if option:
        LoneNode(tmp_path / "other").add(data, *option)
    node.add(data, *BY_IMAGE, "--accept-ids", "The archive has checked this")
    assert "The archive has checked this" in node.command("ledger").out
    node.update(data)


def test_an_unused_id_is_found_in_any_row_and_one_that_changes_nothing_stops_nothing(node, data, monkeypatch):
    monkeypatch.setattr("dopafed_common.data.labels.table.SAMPLE", 2)
    rows, header = [f"{n}.png,x,v{n},{4010232137 + n}" for n in range(6)], "file,label,patient,nhs_number"
    node.add(write_table(data, *rows, header=header))
    write_table(data, *rows, "6.png,x,v6,4010232142", header=header)
    assert "'nhs_number'" in node.update(data, status=2).err


def test_folders_that_each_hold_the_same_subfolders_are_patients(node, data):
    write_images(data, "70011/0/a.png", "70011/1/b.png", "70012/0/c.png", "70012/1/d.png", "70013/0/e.png")
    assert "5 images of 3 patients" in node.add(data).out
    node.approve(data, classes=["0", "1"])
    assert [(file.patient, file.label) for file in node.frozen().values()][1:3] == [("70011", 1), ("70012", 0)]
    write_images(data, "spare/0/f.png")
    assert "may be patients" in node.update(data, status=2).err


@pytest.mark.parametrize(
    ("outer", "inner", "classes"),
    [("ann bo cy", "0 1", None), ("p1 p2", "left right", None), ("healthy sick", "left right", {"healthy", "sick"})],
)
def test_other_folders_with_the_same_subfolders_are_classes_or_in_doubt(data, outer, inner, classes):
    write_images(data, *(f"{one}/{other}/1.png" for one in outer.split() for other in inner.split()))
    report = json.loads(in_process("data", "check", data, "--json", status=0 if classes else 2).out)
    if classes:
        assert set(report["classes"]) == classes
    else:
        pattern = report["problems"][0].partition("--patient-pattern '")[2].partition("'")[0]
        report = json.loads(in_process("data", "check", data, "--json", "--patient-pattern", pattern).out)
        assert (set(report["classes"]), report["patients"]) == (set(inner.split()), len(outer.split()))


@pytest.mark.parametrize("more", [[], ["70099/1/f.png"]])
def test_one_patient_does_not_decide_whether_folders_are_patients(node, data, more):
    node.add(write_images(data, "70011/0/a.png", "70011/1/b.png", "70012/0/c.png", *more))
    node.approve(data, classes=["0", "1"])
    assert node.patients()[:2] == ["70011", "70012"]


def test_a_study_that_closes_during_a_command_that_stops_leaves_no_list(node, data):
    node.add(write_table(data, *ROWS))
    node.approve(data)
    with closing(node.home.ledger()) as ledger:
        ledger.record(Closing(digest=node.digest, reason="finished"))
    node.update(write_table(data, "gone.jpg,x,r"), status=2)
    assert not list(node.home.folder.glob("file-lists/*"))


def test_an_update_says_what_has_changed_and_decodes_only_what_is_new(node, data, monkeypatch):
    node.add(write_patients(data, *"abcde"))
    node.approve(data)
    (data / "0.png").rename(data / "renamed.png")
    write_table(data, "renamed.png,x,a", "1.png,x,b", "2.png,x,c", "3.png,y,d", "new.png,x,f", "more.png,x,g")
    decoded, inspect_files = [], reading.inspect_files
    monkeypatch.setattr(reading, "inspect_files", lambda paths, *rest: decoded.extend(paths) or inspect_files(paths))
    said = node.update(data).out
    assert "Patients: 2 added, 1 changed, 1 gone." in said
    assert "Files that were only renamed: 1." in said
    assert [path.name for path in decoded] == ["new.png", "more.png"]
    assert list(node.frozen()) == ["renamed.png", "1.png", "2.png", "3.png", "4.png"]
    assert dict(dopafed.Node(node.folder).update("scans")) == {
        "version": 3,
        "added": 0,
        "changed": 0,
        "gone": 0,
        "renamed": 0,
    }


def test_a_file_that_is_replaced_under_its_old_size_and_time_is_noticed(node, data):
    write_scan(data / "x" / "1", PatientID="p")
    node.add(data)
    status, content = (data / "x" / "1").stat(), (data / "x" / "1").read_bytes()
    (data / "x" / "1").write_bytes(content[:-1] + bytes([content[-1] ^ 128]))
    os.utime(data / "x" / "1", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "0 added, 1 changed" in node.update(data).out


def test_an_update_compares_new_headers_with_known_ones_and_stores_no_name(node, data):
    write_scan(data / "x" / "1", PatientID="p", PatientBirthDate="19600102", PatientName="Secretname")
    node.add(data)
    write_scan(data / "x" / "2", PatientID="p", PatientBirthDate="19600102", PatientName="Secretname")
    node.update(data)
    assert not holders(node.folder, "Secretname") + holders(node.folder, "19600102")
    write_scan(data / "x" / "3", PatientID="p", PatientBirthDate="19710304")
    assert "several birth dates" in node.update(data, status=2).err


def test_the_choices_about_a_dataset_are_kept(node, data):
    rows = ["1.png,p,1,0", "2.png,q,0,1", "3.png,r,1,0"]
    node.add(write_table(data, *rows, header="file,patient,x,y"))
    (data / "labels.csv").write_text("\n".join(["file;patient;x;y", *rows]).replace(",", ";"), "utf-16")
    assert "0 added, 0 changed, 0 gone" in node.update(data).out

    write_table(data, *(f"{row},1" for row in rows), header="file,patient,x,y,hiv")
    assert "--finding-columns 'x,y'" in node.update(data, status=2).err
    node.update(data, "--finding-columns", "x,y")
    node.update(data)
    write_table(data, *(f"{row},train" for row in rows), header="file,patient,x,y,split")
    assert "splits came from nowhere" in node.update(data, status=2).err
    assert "0 added, 3 changed" in node.update(data, "--new-layout").out


def test_the_same_files_can_serve_as_masks_under_one_budget(node, data):
    write_images(data, "1.png", "2.png", "mask1.png", "mask2.png")
    write_table(data, "1.png,x,p,mask1.png", "2.png,y,q,mask2.png", header="file,label,patient,mask")
    node.add(data)
    assert "node update scans" in node.command("add", "again", data, "--epsilon-cap", 20, status=2).err
    said = node.command("add", "masks", data, "--epsilon-cap", 20, "--task", "segmentation").out
    assert "It shares 2 patients with scans" in said


def test_the_limit_on_size_counts_every_class(node, data, monkeypatch):
    node.add(write_table(data, *ROWS))
    monkeypatch.setattr("dopafed_client.consent.datasets.MAX_PATIENTS", 2)
    assert "at most 2 patients" in node.update(write_table(data, *ROWS, "3.png,z,r"), status=2).err


def test_only_the_catalogue_names_a_patient_once_a_study_is_closed_and_a_backup_never(node, data, tmp_path):
    node.add(write_table(data, "Visit-1.png,x,Mrn-00417", "Visit-2.png,z,Mrn-00526"))
    node.approve(data)
    node.home.cache.mkdir()
    (node.home.cache / "features-3-kind.sqlite").write_text("Visit-1")
    node.command("backup", backup := tmp_path / "node.tar.gz")
    with tarfile.open(backup) as archive:
        content = b"".join(archive.extractfile(member).read() for member in archive if member.isfile())
    assert not [word for word in (b"Mrn-", b"Visit-") if word in content]
    assert len(holders(node.folder, "Mrn-00417")) == 2
    node.close()
    (catalogue,) = (node.home.folder / "catalogues").iterdir()
    assert holders(node.folder, "Mrn-") == holders(node.folder, "Visit-") == [catalogue.name]
    assert "1 to learn from" in node.command("lookup", "Mrn-00417").out
