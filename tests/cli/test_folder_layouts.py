"""Data as nnU-Net, the Decathlon, BraTS and BIDS keep it is read as it lies, and nothing passes for what it is not."""

import itertools
import json
import shutil
from contextlib import closing

import nibabel
import numpy as np
import pytest
from PIL import Image

from dopafed.checking.report import as_json, write_sheet
from dopafed.checking.verdict import Demands, check_data
from dopafed.simulation.shares import share_out, write_share
from dopafed_client.catalogue.reading import with_its_task
from dopafed_client.catalogue.stored import read_catalogue
from dopafed_common.data.example_types import VOLUME, Scope
from dopafed_common.data.instances import Cut
from dopafed_common.data.listing import unlabelled
from dopafed_common.data.read_options import AS_FOUND, ReadOptions
from dopafed_common.data.records import channels_of, files_of, masks_of
from dopafed_common.display import silent
from lone_node import LoneNode
from scans import phantom, write_nifti

SHAPE = (4, 10, 12)
SEEDS = itertools.count()
V2 = {"channel_names": {"0": "T2", "1": "ADC"}, "labels": {"background": 0, "PZ": 1, "TZ": 2}, "file_ending": ".nii"}
V1 = {"modality": {"0": "T2", "1": "ADC"}, "labels": {"0": "clear label", "1": "PZ", "2": "TZ"}}


def scans(folder, *names):
    for name in names:
        write_nifti(folder / name, phantom(next(SEEDS), SHAPE))


def masks(folder, *names, values=(1,)):
    """The first value has 6 voxels, the second 12, and so on."""
    mask = np.zeros(SHAPE, np.uint8)
    for number, value in enumerate(values):
        mask[number, 2 : 4 + 2 * number, 3:6] = value
    for name in names:
        write_nifti(folder / name, mask)


def describe(folder, description):
    (folder / "dataset.json").write_text(json.dumps(description))


def nnunet(folder, cases=("a1", "a2"), description=V2, values=(1, 2), part="Tr"):
    scans(folder, *(f"images{part}/{case}_000{number}.nii" for case in cases for number in (0, 1)))
    masks(folder, *(f"labels{part}/{case}.nii" for case in cases if values), values=values)
    describe(folder, description)
    return folder


def checked(data, reading=None, **declared):
    demands = Demands.of(None, None, None, None, None, {key.replace("__", "."): one for key, one in declared.items()})
    return json.loads(as_json(check_data(data, ReadOptions(**reading or {}), demands, silent)))


def found(data, *keys, **options):
    report = checked(data, **options)
    assert report["problems"] == []
    return [report[key] for key in keys]


def problems(data, **options):
    return " ".join(checked(data, **options)["problems"])


def predicted(path, *channels, **reading):
    (listing,) = unlabelled([path], ReadOptions(**reading), Scope(VOLUME.with_cut(Cut(channels))))
    assert not listing.problems
    return [[file.name for file in files_of(record.path)] for record in listing.records]


ENTRIES = [{"image": f"./imagesTr/a{n}.nii", "label": f".\\labelsTr\\a{n}.nii"} for n in (1, 2)]
CASES = {f"a{n}": {"images": [f"imagesTr/a{n}_000{c}.nii" for c in "01"], "label": f"labelsTr/a{n}.nii"} for n in "12"}


@pytest.mark.parametrize("description", [V2, V1, V1 | {"training": ENTRIES}, V2 | {"dataset": CASES}])
def test_a_description_gives_the_task_the_channels_and_the_structures(tmp_path, description):
    nnunet(tmp_path, ["b1"], values=(), part="Ts")
    nnunet(tmp_path, description=description)
    (tmp_path / "imagesTr" / "._a1_0000.nii").write_text("clutter")
    expected = [2, {"T2": 2, "ADC": 2}, {"PZ": 12, "TZ": 24}, {}]
    for reading in ({}, {"aliases": {"": "none"}}):
        assert found(tmp_path, "exams", "channels", "mask_pixels", "splits", reading=reading) == expected
    assert predicted(tmp_path / "imagesTs", "ADC", "T2") == [["b1_0000.nii", "b1_0001.nii"]]
    listing, reading = with_its_task(tmp_path, AS_FOUND, None, None, None)
    assert (reading.task, [row.channels for row in listing.rows]) == ("segmentation", [("T2",), ("ADC",)] * 2)


def test_the_decathlon_has_its_channels_along_a_fourth_axis(tmp_path):
    masks(tmp_path, "labelsTr/a_0001.nii", "labelsTs/a_0002.nii", values=(1, 2))
    for name in ("imagesTr/a_0001.nii", "imagesTs/a_0002.nii"):
        scans(tmp_path, "first.nii", name)
        nibabel.concat_images([nibabel.load(tmp_path / one, mmap=False) for one in ("first.nii", name)]).to_filename(
            tmp_path / name
        )
    describe(tmp_path, V1)
    assert found(tmp_path, "channels", "splits") == [{"T2": 2, "ADC": 2}, {"train": 1, "test": 1}]


def test_labels_are_read_by_their_names_as_regions_and_without_the_ignored(tmp_path):
    nnunet(tmp_path / "a", description=V2 | {"labels": {"whole": [1, 2], "core": 2, "ignore": 3}}, values=(1, 2, 3))
    assert found(tmp_path / "a", "mask_pixels") == [{"whole": 36, "core": 24}]
    nnunet(tmp_path / "b", description=V2 | {"labels": {"TZ": 1, "PZ": 2}})
    study = {"task": "segmentation", "mask_values": {"PZ": 1, "TZ": 2}}
    assert found(tmp_path / "b", "mask_pixels", **study) == [{"PZ": 24, "TZ": 12}]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"channel_names": {"0": "T2"}}, "is channel 1, which dataset.json does not name"),
        ({"channel_names": {"1": "T2", "2": "ADC"}}, "should number the channels from 0"),
        ({"labels": {"PZ": "one"}}, "should pair a name with a whole number"),
        ({"dataset": {"a": {"images": ["../x.nii"], "label": "labelsTr/a1.nii"}}}, "lies outside"),
        ({"dataset": {"a": {"images": [], "label": "labelsTr/a1.nii"}}}, "where a file's path should be"),
        ({"dataset": CASES | {"b": CASES["a1"]}}, "twice"),
        ({"dataset": {"a": CASES["a1"] | {"label": "gone.nii"}}}, "gone.nii, and there is no such file"),
        ({"file_ending": ".nrrd"}, "file_ending"),
    ],
)
def test_a_faulty_description_is_named(tmp_path, change, expected):
    assert expected in problems(nnunet(tmp_path, description=V2 | change))


def test_a_label_file_gives_a_layout_s_cases_their_patients(tmp_path):
    nnunet(tmp_path, ["a1", "a2", "a3"])
    (tmp_path / "labels.csv").write_text("file,patient,label\na1,P1,x\na2,P1,y")
    assert found(tmp_path, "patients", "classes", "channels") == [1, {"x": 1, "y": 1}, {"T2": 2, "ADC": 2}]
    sizes, left_out = found(tmp_path, "mask_pixels", "left_out", task="segmentation")
    assert (sizes, left_out["scans that labels.csv does not list"]) == ({"PZ": 12, "TZ": 24}, 2)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("BraTS20_Training_00{0}/BraTS20_Training_00{0}_{1}.nii", "t1 t1ce t2 flair seg"),
        ("BraTS-GLI-0000{0}-000/BraTS-GLI-0000{0}-000-{1}.nii", "t1n t1c t2w t2f seg"),
        ("10{0}/{1}.nii", "t1 t1ce t2 flair seg"),
        ("{1}/10{0}.nii", "T1 T1c T2 FLAIR masks"),
    ],
)
def test_case_folders_need_no_flag(tmp_path, pattern, names):
    *sequences, mask = names.split()
    scans(tmp_path, *(pattern.format(case, name) for case in (1, 2) for name in sequences[: 5 - case]))
    masks(tmp_path, *(pattern.format(case, mask) for case in (1, 2)), values=(1, 2, 4))
    (tmp_path / "name_mapping.csv").write_text("Grade,BraTS_2020_subject_ID\nHGG,BraTS20_Training_001")
    flags = {"task": "segmentation"} if pattern.startswith("{1}") else {}
    assert found(tmp_path, "exams", "patients", "splits", "channels", "mask_pixels", **flags) == [
        *(2, None, {}),
        {"T1": 2, "T1c": 2, "T2": 2, "FLAIR": 1},
        {"label 1": 12, "label 2": 24, "label 4": 36},
    ]
    assert sorted(map(len, predicted(tmp_path, "T1", "T1c", "T2", "FLAIR"))) == [3, 4]
    assert len(predicted(tmp_path)) == 7


def test_grades_above_case_folders_are_classes_too(tmp_path):
    for case in ("HGG/a1/a1", "LGG/a2/a2"):
        scans(tmp_path, f"{case}_CT.nii", f"{case}_PT.nii", f"{case}_cbv.nii")
        masks(tmp_path, f"{case}_seg.nii")
    channels = {"CT": 2, "PET": 2, "cbv": 2}
    assert found(tmp_path, "classes", "channels") == [{"HGG": 1, "LGG": 1}, channels]
    assert found(tmp_path, "mask_pixels", "channels", task="segmentation") == [{"lesion": 12}, channels]
    aliased = {"channel_aliases": {"cbv": "ignore"}}
    assert found(tmp_path, "channels", reading=aliased) == [{"CT": 2, "PET": 2}]


def test_two_visits_of_one_patient_are_not_passed_over(tmp_path):
    for case in ("BraTS-GLI-00001-000", "BraTS-GLI-00001-001"):
        scans(tmp_path, f"{case}/{case}-t1n.nii", f"{case}/{case}-t2f.nii")
        masks(tmp_path, f"{case}/{case}-seg.nii")
    assert "--patient-pattern '^(BraTS-" in " ".join(checked(tmp_path)["notes"])


def test_sequences_with_masks_of_their_own_stay_apart(tmp_path):
    scans(tmp_path, "7_ct.nii", "7_pet.nii")
    masks(tmp_path, "7_ct_mask.nii", "7_pet_mask.nii")
    assert found(tmp_path, "exams", "channels", task="segmentation") == [2, {}]
    assert found(tmp_path, "exams", task="segmentation", model__channels=["CT", "PET"]) == [1]


@pytest.mark.parametrize(
    "table",
    [
        "patient,T1_path,flair,mask\nP1,a.nii,b.nii,m.nii\nP2,c.nii,n/a,n.nii",
        "file,patient,sequence,mask\na.nii,P1,T1,m.nii\nb.nii,P1,FLAIR,\nc.nii,P2,T1,n.nii",
        "file,modality,mask\na.nii,T1,m.nii\nb.nii,FLAIR,m.nii\nc.nii,T1,n.nii",
    ],
)
def test_a_label_file_names_channels(tmp_path, table):
    scans(tmp_path, "a.nii", "b.nii", "c.nii")
    masks(tmp_path, "m.nii", "n.nii")
    (tmp_path / "labels.csv").write_text(table)
    expected = [2, {"T1": 2, "FLAIR": 1}, {"lesion": 12}]
    assert found(tmp_path, "exams", "channels", "mask_pixels", task="segmentation") == expected


@pytest.fixture
def bids(tmp_path):
    for subject, session in ("1a", "1b", "2a"):
        folder, name = f"sub-{subject}/ses-{session}", f"sub-{subject}_ses-{session}"
        scans(tmp_path, f"{folder}/anat/{name}_T1w.nii", f"{folder}/anat/{name}_ce-gad_T1w.nii")
        scans(tmp_path, f"{folder}/func/{name}_bold.nii", f"derivatives/prep/{folder}/anat/{name}_desc-preproc_T1w.nii")
        masks(tmp_path, f"derivatives/prep/{folder}/anat/{name}_desc-brain_mask.nii")
        masks(tmp_path, f"derivatives/manual/{folder}/anat/{name}_label-L_mask.nii")
    scans(tmp_path, "sourcedata/sub-1/scan.nii")
    (tmp_path / "participants.tsv").write_text("participant_id\tgroup\tage\nsub-1\tx\t30\nsub-2\ty\tn/a\nsub-3\ty\t9")
    return tmp_path


def test_bids_has_patients_exams_channels_and_masks(bids):
    expected = [2, 3, {"T1": 3, "T1c": 3}]
    assert found(bids, "patients", "exams", "channels", "mask_pixels") == [*expected, {"lesion": 18}]
    by_group = found(bids, "patients", "exams", "channels", "classes", "left_out", reading={"label_column": "group"})
    assert (by_group[:4], sum(by_group[4].values())) == ([*expected, {"x": 2, "y": 1}], 13)
    by_age = {"task": "regression", "range": [0.0, 99.0]}
    assert "'n/a'" in problems(bids, reading={"label_column": "age"}, **by_age)
    assert found(bids, "exams", reading={"label_column": "age", "aliases": {"n/a": "ignore"}}, **by_age) == [2]
    assert found(bids, "patients", reading={"patient_column": "none"}) == [None]
    assert [len(files) for files in predicted(bids / "sub-1", "T1", "T1c")] == [2, 2]
    (bids / "participants.tsv").write_text("participant_id\nsub-1\nsub-2")
    assert found(bids, "patients") == [2]


def test_a_copy_of_a_mask_in_another_space_does_no_harm(bids):
    masks(bids, "derivatives/manual/sub-2/ses-a/anat/sub-2_ses-a_space-MNI152_label-L_mask.nii", values=(1, 1))
    assert found(bids, "mask_pixels", reading={"aliases": {"": "none"}}) == [{"lesion": 18}]


def test_a_node_keeps_the_channels_and_follows_an_update(bids, tmp_path_factory):
    node = LoneNode(tmp_path_factory.mktemp("node") / "home")
    node.add(bids)
    shutil.move(bids / "derivatives/manual", bids / "derivatives/other")
    assert "would now come from the masks in derivatives/other" in node.update(bids, status=2).err
    node.update(bids, "--new-layout")
    with closing(node.home.ledger()) as ledger:
        images = read_catalogue(node.home, ledger, bids.name)
    assert {(image.patient, image.channels, image.masks[0].labels) for image in images} == {
        (f"sub-{number}", (name,), (("lesion", (1,)),)) for number in (1, 2) for name in ("T1w", "ce-gad_T1w")
    }


def test_rival_pipelines_are_named_and_one_is_chosen_by_its_folder(bids):
    masks(bids, "derivatives/auto/sub-2/ses-a/anat/sub-2_ses-a_dseg.nii", values=(3, 5))
    (bids / "derivatives/auto/dseg.tsv").write_text("index\tname\n3\tcore\n5\toedema")
    assert "masks in 'derivatives/auto' and in 'derivatives/manual'" in problems(bids)
    assert found(bids / "derivatives/manual", "patients", "mask_pixels") == [2, {"lesion": 18}]
    leaving_out = {"aliases": {"": "ignore"}}
    assert found(bids / "derivatives/auto", "mask_pixels", reading=leaving_out) == [{"core": 6, "oedema": 12}]


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["space-MNI152_mask"], "in another space"), (["desc-rater1_mask", "desc-rater2_mask"], "rival masks")],
)
def test_an_unfit_mask_is_neither_used_nor_taken_for_health(bids, names, expected):
    folder = bids / "derivatives/manual/sub-2/ses-a/anat"
    shutil.rmtree(folder)
    masks(folder, *(f"sub-2_ses-a_{name}.nii" for name in names))
    assert expected in problems(bids, reading={"aliases": {"": "none"}})
    assert found(bids, "exams", reading={"aliases": {"": "ignore"}}) == [2]


def test_a_share_carries_the_channels_and_the_labels(tmp_path):
    swapped = ReadOptions(channel_aliases={"T2": "ADC", "ADC": "T2"}, patient_column="none")
    data = nnunet(nnunet(tmp_path / "data", ["b1"], part="Ts"), ["a1", "a2", "a3"])
    shared = share_out(data, None, 3, "iid", {}, reading=swapped)
    plan, records = shared.plan, shared.listing.split("train")
    assert (plan.task.name, plan.classes, plan.model.channels) == ("segmentation", ["PZ", "TZ"], ["ADC", "T2"])
    share = write_share(tmp_path / "share.csv", records, False, plan)
    again = plan.task.labels.list_examples(share, shared.reading, plan.classes, plan.model.scope)
    assert [(channels_of(one.path), masks_of(one.path)) for one in again.records] == [
        ((("ADC",), ("T2",)), masks_of(one.path)) for one in records
    ]
    assert not again.problems


def test_the_contact_sheet_has_a_tile_for_each_channel(tmp_path):
    data, demands = nnunet(tmp_path / "data"), Demands.of(None, None, None)
    (data / "imagesTr" / "a2_0001.nii").unlink()
    write_sheet(check_data(data, AS_FOUND, demands, silent), demands, tmp_path / "sheet.png")
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    tiles = [sheet[top : top + 224, left : left + 224] for top in (32, 282) for left in (6, 236)]
    assert (sheet.shape[1], [tile.any() for tile in tiles]) == (466, [True, True, True, False])


def test_one_test_case_does_not_decide_the_split_of_all_others(tmp_path):
    nnunet(tmp_path, [f"a{number}" for number in range(4)])
    assert not with_its_task(tmp_path, AS_FOUND, None, None, None)[0].ambiguities
    nnunet(tmp_path, ["b1"], part="Ts")
    (words,) = with_its_task(tmp_path, AS_FOUND, None, None, None)[0].ambiguities
    assert "only because of 1 of 5 cases" in words
    listing, _ = with_its_task(tmp_path, ReadOptions(split_column="none"), None, None, None)
    assert (listing.ambiguities, listing.has_splits) == ([], False)
