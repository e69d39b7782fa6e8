"""Spreadsheets, MedMNIST files, aliases and findings."""

import datetime

import numpy as np
import openpyxl
import pytest

from dopafed import UserError, load_image
from dopafed_common.data.categories import classes_of, targets_of
from dopafed_common.data.files import content_hash
from dopafed_common.data.listing import list_examples, read_listing
from dopafed_common.data.read_options import ReadOptions

FINDINGS = ["Mass", "Oedema", "Pleural, other"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("1.png", "2.png", "3.png", "007.png", "1.2.840.5"):
        (tmp_path / "images" / name).touch()
    return tmp_path


@pytest.fixture
def read(folder):
    def read_text(text, classes=None, multi_label=None, **reading):
        (folder / "labels.csv").write_text(text)
        return read_listing(folder, ReadOptions.checked(reading, "It"), classes=classes, multi_label=multi_label)

    return read_text


def workbook(folder, *sheets):
    book = openpyxl.Workbook()
    book.active.append(["How to fill this in"])
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"s{number}")
        for row in rows:
            sheet.append(row)
        sheet["A3"].number_format = "000"
    book.save(folder / "labels.xlsx")


def test_a_spreadsheets_numbers_are_the_ids_that_it_shows(folder):
    workbook(folder, [["Export"], ["Image", "Grade", "MRN"], [7, 2.0, "007"], [], [1, 10, 7]])
    records = read_listing(folder).records
    assert [(r.path.name, r.label, r.patient) for r in records] == [("007.png", "2", "007"), ("1.png", "10", "7")]
    assert classes_of(records) == ["2", "10"]


@pytest.mark.parametrize("patient", [12345678901234567890, datetime.date(2026, 3, 1), "1.2E+15", "n/a"])
def test_an_id_that_a_spreadsheet_has_spoilt_is_refused(folder, patient):
    workbook(folder, [["file", "label", "patient"], [1, "a", patient]])
    with pytest.raises(UserError, match=r"line 2: '1\.png' has (the|no) patient"):
        read_listing(folder)


def test_two_sheets_are_not_guessed_between(folder):
    workbook(folder, [["file", "label"], [1, "a"]], [["file", "label"], [2, "b"]])
    with pytest.raises(UserError, match="'s0' and 's1' could each"):
        read_listing(folder)
    assert read_listing(folder, ReadOptions(sheet="s1")).records[0].label == "b"
    (folder / "labels.xlsx").write_bytes((folder / "labels.xlsx").read_bytes()[:900])
    with pytest.raises(UserError, match="cannot be read as an xlsx"):
        read_listing(folder)


def test_options_name_other_columns(read):
    text = "Bild;Befund;Fall;Teil;label;patient\n1;a;p;test;x;\n"
    (record,) = read(
        text, file_column="bild", label_column="Befund", patient_column="Fall", split_column="Teil"
    ).records
    assert (record.label, record.patient, record.split) == ("a", "p", "test")
    with pytest.raises(UserError, match=r"no column 'Kasus'\. It has 'Bild', 'Befund'"):
        read(text, file_column="Bild", patient_column="Kasus")


def test_a_loose_name_counts_only_where_nothing_better_does(read):
    listing = read("id,file,grade,label,dataset\n2,1.png,x,a,kaggle\n")
    assert (listing.records[0].path.name, listing.records[0].label, listing.has_splits) == ("1.png", "a", False)
    assert read("id_code,diagnosis,subset\n1,0,TEST\n").records[0].split == "test"


def test_names_from_another_machine_and_names_with_dots(read, folder):
    listing = read(f"file,label\nD:\\export\\Images\\1.png,a\n{folder.name}/images/2.png,a\n1.2.840.5,a\n")
    assert [record.path.name for record in listing.records] == ["1.png", "2.png", "1.2.840.5"]
    for name in ("1.2.840", "other/1.png", "/export/other/1.png", "1.jpg", "07"):
        with pytest.raises(UserError, match="there is no file"):
            read(f"file,label\n{name},a\n")


def test_a_pattern_finds_the_patient_in_the_name_or_with_a_slash_in_the_path(read):
    text = "file,label,patient\n1,a,p\n007,a,p\n"
    assert [r.patient for r in read(text, patient_pattern="^[0-9]+").records] == ["1", "007"]
    assert [r.patient for r in read(text, patient_pattern="^(.*)/").records] == ["images", "images"]
    with pytest.raises(UserError, match=r"line 2: '1\.png' has no patient in the pattern"):
        read(text, patient_pattern="^0(0)")
    for pattern in ("(", "(a)(b)"):
        with pytest.raises(UserError, match="patient_pattern: should"):
            read(text, patient_pattern=pattern)


def test_aliases_map_labels_by_name_and_an_unknown_one_is_refused(read):
    text = "file,label\n1,Ödem\n2,1.0\n3,unsure\n007,\n"
    listing = read(text, aliases={"ödem": "oedema", "1": "normal", "unsure": "ignore", "": "ignore"})
    assert targets_of(listing.records, ["absent", "normal", "oedema"], listing.source) == [2, 1]
    assert [path.name for path in listing.ignored] == ["3.png", "007.png"]
    with pytest.raises(UserError, match=r"(?s)--alias.*'oedema'"):
        targets_of(listing.records, ["absent", "normal"], listing.source)


@pytest.mark.parametrize(
    ("text", "aliases"),
    [
        ('file,label\n1,"mass|Pleural, other"\n2,No Finding\n3,Mass; edema?\n', {"edema?": "ignore:Oedema"}),
        (
            "file,label\n1,\"pl, mass, hernia\"\n2,\n3,\"['mass', 'u']\"\n",
            {"pl": FINDINGS[2], "hernia": "none", "": "none", "u": "ignore:oedema"},
        ),
        (
            'file,Sex,No Finding,Edema,Mass,"Pleural, other"\n1,0,,,1.0,1\n2,1,1,0,,\n3,1,,-1.0,1,0\n',
            {"-1": "ignore", "Edema": "Oedema"},
        ),
    ],
)
def test_findings_in_one_cell_or_in_a_column_each(read, text, aliases):
    listing = read(text, FINDINGS, True, aliases=aliases)
    assert targets_of(listing.records, FINDINGS, listing.source) == [(1, 0, 1), (0, 0, 0), (1, -1, 0)]


def test_what_a_hospital_does_not_know_is_not_taken_as_absent(read):
    def targets(text, **aliases):
        return targets_of(read(text, FINDINGS, True, aliases=aliases).records, FINDINGS, None)

    assert targets("file,label\n1,mass|unsure\n", unsure="ignore") == [(1, -1, -1)]
    text = "file,Mass,Oedema\n1,1,0\n"
    with pytest.raises(UserError, match="no column for the finding 'Pleural, other'"):
        targets(text)
    assert targets(text, **{FINDINGS[2]: "ignore"}) == [(1, 0, -1)]
    with pytest.raises(UserError, match=r"(?s)line 3: .* has '-1' for 'Mass'.*line 4: .* only empty cells"):
        targets(text + "2,-1,0\n3,,\n", **{FINDINGS[2]: "ignore"})


@pytest.mark.parametrize(
    ("text", "multi_label", "labels"),
    [
        ("file,label\n1,a|b\n2,a\n", True, ["a|b", "a"]),
        ("file,label\n1,a|b\n2,c\n", False, ["a|b", "c"]),
        ("file,age,a,b\n1,50,1,1\n2,61,0,0\n", True, ["a|b", "no finding"]),
        ("file,a,b\n1,0.0,1.0\n2,1.0,0.0\n", False, ["b", "a"]),
    ],
)
def test_without_a_study_the_data_says_whether_it_has_findings(read, text, multi_label, labels):
    listing = read(text)
    assert (listing.multi_label, [str(record.label) for record in listing.records]) == (multi_label, labels)


def test_a_study_with_one_label_refuses_two(read):
    with pytest.raises(UserError, match="marked in 2 of the classes' columns"):
        read("file,a,b\n1,1,1\n", ["a", "b"], False)


@pytest.mark.parametrize(("save", "shape"), [(np.savez, (5, 6)), (np.savez_compressed, (5, 6, 3))])
def test_a_medmnist_file(tmp_path, save, shape):
    images = np.random.default_rng(0).integers(256, size=(4, *shape), dtype=np.uint8)
    labels = np.array([[0], [1], [1], [0]], np.uint8)
    save(
        path := tmp_path / "set.npz",
        train_images=images[:3],
        train_labels=labels[:3],
        test_images=images[3:],
        test_labels=labels[3:],
    )
    listing = read_listing(path, ReadOptions(aliases={"1": "ill"}))
    assert [(r.label, r.split) for r in listing.records] == [("0", "train"), *[("ill", "train")] * 2, ("0", "test")]
    for record, image in [*zip(listing.records, images, strict=True)][::-1]:
        assert np.allclose(load_image(record.path) * 255, image.reshape(5, 6, -1))

    save(path, train_images=images[::-1], train_labels=np.array([[0, 1], [1, 1], [0, 0], [1, 0]]))
    listing = read_listing(path, ReadOptions(aliases={"0": "mass", "1": "ignore"}))
    assert [str(record.label) for record in listing.records] == ["no finding", "mass"] * 2
    assert np.allclose(load_image(listing.records[0].path) * 255, images[3].reshape(5, 6, -1))


def test_an_archived_images_hash_never_changes(tmp_path):
    """Approvals pin it."""
    np.savez(tmp_path / "a.npz", train_images=np.arange(12, dtype=np.uint8).reshape(1, 3, 4))
    assert content_hash(tmp_path / "a.npz" / "train_images" / "0")[:16] == "cc084b87f5795ad0"


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"train_images": np.zeros((2, 8, 8, 4), np.uint8)}, "1 or 3 channels"),
        ({"train_images": np.zeros((2, 8, 8))}, "should be uint8"),
        ({"train_images": np.zeros((2, 8, 8), np.uint8), "train_labels": np.zeros(3)}, "a row for each of the 2"),
        ({"train_images": np.zeros((1, 8, 8), np.uint8), "train_labels": np.array([{}])}, "allow_pickle"),
        ({"x": np.zeros(1)}, "not a MedMNIST file"),
    ],
)
def test_another_kind_of_archive_is_refused(tmp_path, arrays, words):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=words):
        list_examples(tmp_path / "a.npz")
