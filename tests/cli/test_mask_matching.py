"""Each mask is the structure that it says it is, on the scan that it refers to, and no file takes another's role."""

import copy
import gzip
import json

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.sr.codedict import codes

from dicoms import item, write_dicom
from dopafed.checking.report import as_json, in_words
from dopafed.checking.verdict import Demands, check_data
from dopafed_common.data.example_types import VOLUME
from dopafed_common.data.files import files_under
from dopafed_common.data.instances import Files
from dopafed_common.data.masks.canvas import canvas_of, masked_source
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import Structures
from dopafed_common.data.masks.writing import write_mask
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Exam, Mask
from dopafed_common.display import silent
from scans import phantom, write_enhanced, write_itk, write_nifti, write_series, write_spect

SHAPE = (4, 20, 24)
SCAN = phantom(shape=SHAPE)
ORGAN, TUMOUR = np.zeros((2, *SHAPE), np.uint8)
ORGAN[:3, 2:12, 3:13], TUMOUR[1:3, 4:7, 5:9] = 1, 1
PLACED = {"FrameOfReferenceUID": "1.2.7", "SliceThickness": 2.5}
COPIED = ("PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime")


def verdict(data, *classes, per="volume", alias=None, **values):
    declared = {"task": "segmentation"} | ({"classes": [*classes]} if classes else {})
    demands = Demands.of(None, None, None, per, None, declared | ({"mask_values": values} if values else {}))
    return check_data(data, ReadOptions(aliases={"": alias} if alias else {}), demands, silent)


def pixels(*arguments, **options):
    """The size of each structure, or else the problems."""
    report = json.loads(as_json(verdict(*arguments, **options)))
    return " ".join(report["problems"]) or report["mask_pixels"]


def write_seg(path, slices, mask, label, code=codes.SCT.Tissue, change=None):
    sources = [pydicom.dcmread(one) for one in slices]
    for source in sources:
        source.update(dict.fromkeys(COPIED, ""))
    segments = [highdicom.seg.SegmentDescription(1, label, codes.SCT.Tissue, code, "MANUAL")]
    new = highdicom.UID
    highdicom.seg.Segmentation(sources, mask, "BINARY", segments, new(), 9, new(), 1, "a", "b", "c", "d").save_as(path)
    if change:
        seg = pydicom.dcmread(path)
        change(seg)
        seg.save_as(path)


def save(path, values, palette=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.uint8(values))
    if palette:
        image.putpalette(palette)
    image.save(path)


@pytest.fixture
def slices(tmp_path):
    return write_series(tmp_path / "ct", SCAN, **PLACED)


def test_a_seg_is_matched_by_its_name_its_code_or_its_number(tmp_path, slices):
    write_seg(tmp_path / "1.dcm", slices, ORGAN, "Liver")
    assert "has the segments 1 'Liver'" in pixels(tmp_path, "tumour")
    assert "has the segments 1 'Liver'" in pixels(tmp_path)
    assert pixels(tmp_path, organ=1) == {"organ": 300}
    write_seg(tmp_path / "2.dcm", slices, TUMOUR, "Tumor 1", codes.SCT.Neoplasm)
    assert pixels(tmp_path, "tumour") == pixels(tmp_path, tumour=1) == {"tumour": 24}
    assert pixels(tmp_path, "neoplasm", "liver") == {"neoplasm": 24, "liver": 300}
    assert "both would be one of organ" in pixels(tmp_path, organ=1)
    assert "tumour: 24 voxels in all; 0.024 mL in an example" in in_words(verdict(tmp_path, "tumour"))


@pytest.mark.parametrize(
    ("label", "code", "size"),
    [("Nodule 1", codes.SCT.Tissue, 24), ("Segment_1", codes.SCT.Tissue, 24), ("Rest", codes.DCM.Background, 0)],
)
def test_a_lone_segment_is_the_lesion_unless_it_is_the_background(tmp_path, slices, label, code, size):
    write_seg(tmp_path / "1.dcm", slices, TUMOUR, label, code)
    assert pixels(tmp_path) == {"lesion": size}


def source_of(seg, frame=0):
    return seg.PerFrameFunctionalGroupsSequence[frame].DerivationImageSequence[0].SourceImageSequence[0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda seg: seg.update({"PatientID": "P2"}), "another patient"),
        (lambda seg: seg.update({"FrameOfReferenceUID": "1.2.8"}), "another frame of reference"),
        (lambda seg: seg.ReferencedSeriesSequence[0].update({"SeriesInstanceUID": "1.9"}), "another series"),
        (lambda seg: source_of(seg).update({"ReferencedSOPInstanceUID": "1.9"}), "refers to another image"),
        (lambda seg: source_of(seg).update(source_of(seg, 1)), "refers to one slice and lies on another"),
    ],
)
def test_a_seg_must_refer_to_its_image(tmp_path, slices, change, words):
    write_seg(tmp_path / "s.dcm", slices, TUMOUR, "lesion", change=change)
    (tmp_path / "labels.csv").write_text("folder,mask\nct,s.dcm")
    assert words in pixels(tmp_path)


def test_the_frames_of_another_series_are_not_this_one_s(tmp_path, slices):
    def give_away(seg):
        source_of(seg).ReferencedSOPInstanceUID = "1.9.1"
        instances = [item(ReferencedSOPInstanceUID="1.9.1")]
        seg.ReferencedSeriesSequence.append(item(SeriesInstanceUID="1.9", ReferencedInstanceSequence=instances))

    write_seg(tmp_path / "s.dcm", slices, TUMOUR, "lesion", change=give_away)
    assert pixels(tmp_path) == {"lesion": 12}


def test_a_cropped_flipped_and_turned_seg_lies_where_it_says(tmp_path, slices):
    def crop(seg):
        frames = seg.pixel_array[:, 9:1:-1, 4:10].transpose(0, 2, 1)
        seg.Rows, seg.Columns, seg.PixelData = 6, 8, pydicom.pixels.pack_bits(frames)
        shared = seg.SharedFunctionalGroupsSequence[0]
        shared.PlaneOrientationSequence[0].ImageOrientationPatient = [0, -1, 0, 1, 0, 0]
        shared.PixelMeasuresSequence[0].PixelSpacing = [0.5, 0.8]
        for frame in seg.PerFrameFunctionalGroupsSequence:
            frame.PlanePositionSequence[0].ImagePositionPatient[:2] = [-5 + 4 * 0.5, 7 + 9 * 0.8]

    write_seg(tmp_path / "s.dcm", slices, TUMOUR, "lesion", change=crop)
    files = Files(Exam("e", tuple(sorted(slices))))
    canvas = canvas_of(files, masked_source(files, VOLUME))
    flags = read_masks([Mask(str(tmp_path / "s.dcm"))], files, canvas, Structures(["lesion"]))[0]
    assert np.array_equal(canvas.as_stored(flags), TUMOUR)
    assert pixels(tmp_path, per="image") == {"lesion": 24}


@pytest.mark.parametrize(("frames", "expected"), [((1, 2, 3), {"lesion": 100}), ((1, 3, 4), "does not mark frame 2")])
def test_a_loop_has_the_mask_of_the_frame_that_is_used(tmp_path, frames, expected):
    ids = {"PatientID": "P1", "StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.4"}
    loop = pydicom.dcmread(write_dicom(tmp_path / "data" / "loop", SCAN, frames=True, FrameTime=30, **ids))
    moving = (
        np.stack([np.roll(ORGAN[0], 3 * number, axis=1) for number in range(4)]) * (np.arange(4) < 3)[:, None, None]
    )

    def refer_to_loop(seg):
        seg.ReferencedSeriesSequence[0].SeriesInstanceUID = "1.2.4"
        for place, number in enumerate(frames):
            source_of(seg, place).update(
                {"ReferencedSOPInstanceUID": loop.SOPInstanceUID, "ReferencedFrameNumber": number}
            )

    slices = write_series(tmp_path / "ct", SCAN, **PLACED)
    write_seg(tmp_path / "data" / "s.dcm", slices, moving.astype(np.uint8), "lesion", change=refer_to_loop)
    found = pixels(tmp_path / "data", per="image")
    assert expected in found if isinstance(expected, str) else found == expected
    (tmp_path / "data" / "s.dcm").unlink()
    for number in (0, 1):
        save(tmp_path / "data" / f"loop_mask_{number}.png", moving[number])
    assert "which frame they are of" in pixels(tmp_path / "data", per="image")


@pytest.mark.parametrize(("image", "folder"), [("s1/ct.nii", "s1/segmentations"), ("images/7.nii", "masks/7")])
def test_a_folder_of_organs_gives_those_that_are_named(tmp_path, image, folder):
    write_nifti(tmp_path / image, SCAN)
    write_nifti(tmp_path / folder / "gallbladder.nii", ORGAN)
    assert "gallbladder.nii is not named after liver" in pixels(tmp_path, "liver")
    write_nifti(tmp_path / folder / "liver.nii", TUMOUR)
    assert pixels(tmp_path, "liver") == pixels(tmp_path, liver=1) == {"liver": 24}
    assert pixels(tmp_path, liver=1, gallbladder=2) == {"liver": 24, "gallbladder": 300}
    assert "both would be one of" in pixels(tmp_path, liver=1, spleen=2)


def test_labels_are_read_scaled_cropped_and_named_by_slicer(tmp_path):
    write_itk(tmp_path / "images" / "1.mha", SCAN)
    mask = write_nifti(tmp_path / "masks" / "1.nii", (ORGAN + TUMOUR).astype(np.float32))
    image = copy.deepcopy(nibabel.load(mask, mmap=False).slicer[2:15, 1:14, :3])
    image.set_data_dtype(np.uint8)
    image.to_filename(mask)
    assert 1 not in nibabel.load(mask).get_fdata()
    assert pixels(tmp_path, a=1, b=2) == {"a": 276, "b": 24}
    mask.unlink()
    slicer = write_itk(tmp_path / "masks" / "1.seg.nrrd", ORGAN + TUMOUR)
    names = b"Segment0_Name:=Liver\nSegment0_LabelValue:=1\nSegment1_Name:=Tumour\nSegment1_LabelValue:=2"
    slicer.write_bytes(slicer.read_bytes().replace(b"# A comment", names))
    assert pixels(tmp_path, "tumour") == {"tumour": 24}


RIM = np.pad(np.pad(np.ones((4, 4)), 1, constant_values=255), ((7, 7), (9, 9)))
PURPLE, YELLOW, WHITE, BLACK = [68, 1, 84], [253, 231, 37], [255] * 3, [0] * 3


@pytest.mark.parametrize(
    ("values", "palette", "expected"),
    [
        (RIM, None, "has the value 1 beside 0, 255"),
        (np.where(RIM == 1, 128, RIM), None, "has the value 128 beside 0, 255"),
        (TUMOUR[1], PURPLE + YELLOW, 12),
        (TUMOUR[0], PURPLE + YELLOW, 0),
        (TUMOUR[1], BLACK + BLACK, 12),
        (1 - TUMOUR[1], WHITE + BLACK, 12),
        (TUMOUR[1], WHITE + BLACK, "its background is unclear"),
        (np.tile(PURPLE, (20, 24, 1)), None, "one colour throughout"),
    ],
)
def test_neither_a_rim_nor_a_background_becomes_the_lesion(tmp_path, values, palette, expected):
    save(tmp_path / "images" / "1.png", SCAN[0] % 256)
    save(tmp_path / "masks" / "1.png", values, palette)
    found = pixels(tmp_path, per="image")
    assert expected in found if isinstance(expected, str) else found == {"lesion": expected}
    if values is RIM:
        assert pixels(tmp_path, per="image", lesion=1, background=255) == {"lesion": 16}


def write_files(folder, images, masks):
    for seed, name in enumerate(images):
        write_nifti(folder / name, phantom(seed, SHAPE))
    for name in masks:
        write_nifti(folder / name, TUMOUR)


@pytest.mark.parametrize("alias", [None, "none", "ignore"])
def test_the_channels_of_a_case_are_one_exam(tmp_path, alias):
    write_files(tmp_path, [f"imagesTr/c_1_000{n}.nii" for n in range(3)], ["labelsTr/c_1.nii"])
    found = verdict(tmp_path, alias=alias)
    assert ([len(record.path.files) for record in found.records], found.problems) == ([3], [])
    assert pixels(tmp_path, alias=alias) == {"lesion": 24}


def test_cases_that_are_numbered_like_channels_stay_apart(tmp_path):
    write_files(tmp_path, [f"imagesTr/c_000{n}.nii" for n in range(3)], ["labelsTr/c_0000.nii", "labelsTr/c_0001.nii"])
    assert [record.names for record in verdict(tmp_path, alias="none").records] == [("lesion",), ("lesion",), ()]


@pytest.mark.parametrize("form", ["names", "folders", "DICOM"])
def test_another_sequence_of_a_scan_is_never_a_healthy_exam(tmp_path, form):
    if form == "DICOM":
        write_seg(tmp_path / "s.dcm", write_series(tmp_path / "a", SCAN, **PLACED), TUMOUR, "lesion")
        write_series(tmp_path / "b", SCAN + 50, **PLACED)
    elif form == "names":
        write_files(tmp_path, ["1_t1.nii", "1_flair.nii"], ["1_t1_mask.nii"])
    else:
        write_files(tmp_path, ["T1/1.nii", "T2/1.nii"], ["T1/1_mask.nii"])
    assert pixels(tmp_path) == {"lesion": 24}
    for alias in (None, "none", "ignore"):
        assert [record.names for record in verdict(tmp_path, alias=alias).records] == [("lesion",)]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("image/1.nii", "label/1.nii"),
        ("imagesVal/1.nii", "labelsVal/1.nii"),
        ("images_train/1.nii", "masks_train/1.nii"),
        ("img/img0001.nii", "label/label0001.nii"),
        ("volume-1.nii", "segmentation-1.nii"),
        ("1_image.nii", "1_label.nii"),
        ("a/image.nii", "a/label.nii"),
    ],
)
def test_labels_are_never_images(tmp_path, image, mask):
    write_files(tmp_path, [image], [mask])
    assert [record.names for record in verdict(tmp_path, alias="none").records] == [("lesion",)]


def test_nothing_is_healthy_where_no_mask_is_found(tmp_path):
    write_files(tmp_path, ["in/1.nii"], ["out/1.nii"])
    for alias in (None, "none"):
        problems = pixels(tmp_path, alias=alias)
        assert ("no other image has one" in problems, "=none" in problems) == (True, False)


def written(folder, flags, structures):
    files = Files(Exam("e", tuple(files_under(folder))))
    canvas = canvas_of(files, masked_source(files, VOLUME))
    return write_mask(structures, files, canvas, np.uint16(flags)), files, canvas


IDS = PLACED | {"StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.4"}


def with_measures_in_frames(folder):
    dataset = pydicom.dcmread(write_enhanced(folder / "a", SCAN, SOPClassUID=uid.EnhancedMRImageStorage, **IDS))
    for frame in dataset.PerFrameFunctionalGroupsSequence:
        frame.update(dataset.SharedFunctionalGroupsSequence[0])
    del dataset.SharedFunctionalGroupsSequence
    dataset.save_as(folder / "a")


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda folder: write_series(folder, SCAN, FrameOfReferenceUID="1.2.7", PatientSex="U"), ""),
        (lambda folder: write_series(folder, SCAN, PatientBirthDate="00000000", **PLACED), ""),
        (lambda folder: write_spect(folder / "a", SCAN, **IDS), ""),
        (with_measures_in_frames, ""),
        (lambda folder: write_series(folder, SCAN), "has no FrameOfReferenceUID"),
        (lambda folder: write_series(folder, SCAN, SOPClassUID="1.2.99", **PLACED), "SOPClassUID"),
    ],
)
def test_every_series_gets_a_mask_on_its_own_voxels(tmp_path, write, reason):
    write(tmp_path / "in")
    mask, files, canvas = written(tmp_path / "in", TUMOUR, Structures(["a"]))
    assert (mask.extension, reason in mask.note) == (".nii.gz" if reason else ".dcm", True)
    assert mask.sizes["a"] == (24, pytest.approx(0.024), "mL")
    (tmp_path / "mask").write_bytes(mask.content)
    assert np.array_equal(read_masks([Mask(str(tmp_path / "mask"))], files, canvas, Structures(["a"]))[0], TUMOUR)


@pytest.mark.parametrize("values", [None, {"tumour": [1], "liver": [2]}])
@pytest.mark.parametrize("heights", [None, [0, 2, 4, 7]])
def test_the_sizes_are_those_in_the_file(tmp_path, values, heights):
    write_series(tmp_path, SCAN, heights=heights)
    mask = written(tmp_path, TUMOUR + 2 * ORGAN, Structures(["tumour", "liver"], values))[0]
    image = nibabel.Nifti1Image.from_bytes(gzip.decompress(mask.content))
    voxel = abs(np.linalg.det(image.affine)) / 1000
    sizes = [np.sum(image.get_fdata() == value) * voxel for value in (1, 2)]
    assert [size.amount for size in mask.sizes.values()] == pytest.approx(sizes)
    assert sizes == pytest.approx([0.024, 0.276], rel=0.4)
