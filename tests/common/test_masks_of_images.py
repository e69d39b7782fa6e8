"""Finding masks, and reading them in each of their forms."""

import io

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.sr.codedict import codes
from scipy import ndimage

from dopafed import UserError
from dopafed_common.data.example_types import ANY, IMAGE, VOLUME, Scope
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import require_no_problems
from dopafed_common.data.masks.canvas import canvas_of, masked_source
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import Structures
from dopafed_common.data.masks.writing import write_mask
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Exam, Mask
from dopafed_common.inputs.points import drawn
from dopafed_common.tasks.segmentation.metrics import surface_distance
from dopafed_common.tasks.table import named_task
from scans import phantom, write_enhanced, write_nifti, write_series

ROWS, COLUMNS = np.indices((40, 48))
DISC, BOX = np.hypot(ROWS - 14, COLUMNS - 16) < 10, (ROWS > 28) & (COLUMNS > 30)
ONE, TWO = Structures(["lesion"]), Structures(["liver", "tumour"], {"liver": [1, 2], "tumour": [2]})
COLOURED = Structures(["a", "b"], {"a": ["#ff0000"], "b": ["#00ff00"]})


def save(path, pixels=DISC, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels if pixels.dtype in (bool, np.uint16) else pixels.astype(np.uint8))
    (image.convert(mode) if mode else image).save(path, **options)
    return path


def read(images, masks, structures=ONE):
    files = Files(Exam("e", tuple(sorted(images))))
    canvas = canvas_of(files, masked_source(files, IMAGE if images[0].suffix == ".png" else VOLUME))
    return canvas, read_masks([Mask(str(path)) for path in masks], files, canvas, structures)[0]


@pytest.mark.parametrize(
    ("name", "pixels", "mode", "structures", "flags"),
    [
        ("m.png", DISC, None, ONE, DISC),
        ("m.png", 1 * DISC, None, ONE, DISC),
        ("m.png", 0 * DISC, None, ONE, 0 * DISC),
        ("m.jpg", 0 * DISC, None, ONE, 0 * DISC),
        ("m.jpg", 255 * DISC, "RGB", ONE, DISC),
        ("m.tif", 900 * DISC.astype(np.uint16), None, ONE, DISC),
        ("m.png", DISC[..., None] * [128, 0, 0], "P", ONE, DISC),
        ("m.png", DISC[..., None] * [0, 0, 0, 255], None, ONE, DISC),
        ("m.png", DISC + 2 * BOX, None, TWO, DISC + 3 * BOX),
        ("m.png", DISC + 2 * BOX, "P", TWO, DISC + 3 * BOX),
        ("m.png", np.dstack([255 * DISC, 255 * BOX, 0 * BOX]), None, COLOURED, DISC + 2 * BOX),
        ("7_tumour_mask.png", DISC, None, Structures(["liver", "tumour"]), 2 * DISC),
    ],
)
def test_a_picture_s_mask_is_read_in_any_form(tmp_path, name, pixels, mode, structures, flags):
    found = read([save(tmp_path / "i.png")], [save(tmp_path / name, pixels, mode)], structures)[1]
    assert np.array_equal(found[0], flags)


@pytest.mark.parametrize(
    ("name", "pixels", "structures", "words"),
    [
        ("m.png", DISC.T, ONE, "has 40 × 48 pixels, and its image 48 × 40"),
        ("m.png", DISC + 2 * BOX, ONE, "has the value 1 beside 0, 2"),
        ("m.png", 128 * DISC + 255 * BOX, ONE, "has the value 128"),
        ("m.png", 3 * DISC, TWO, "has the value 3"),
        ("m.jpg", 2 * DISC, TWO, "JPEG, which cannot keep values apart"),
        ("m.jpg", 1 * DISC, ONE, "JPEG, which cannot keep values apart"),
        ("m.png", DISC, Structures(["liver", "tumour"]), "is not named after one of liver, tumour"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(tmp_path, name, pixels, structures, words):
    with pytest.raises(ImageError, match=words):
        read([save(tmp_path / "i.png")], [save(tmp_path / name, pixels)], structures)


def lump():
    inside = np.zeros((12, 20, 24), np.uint8)
    inside[7:10, 3:9, 4:10], inside[8, 4:6, 5:7] = 1, 2
    return inside


def write_seg(path, slices, values, labels, kind="BINARY"):
    sources = [pydicom.dcmread(one) for one in slices]
    for source in sources:
        source.update(dict.fromkeys(("PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"), ""))
        source.update(dict.fromkeys(("StudyID", "StudyDate", "StudyTime"), ""))
    tissue, uid = codes.SCT.Tissue, highdicom.UID
    segments = [highdicom.seg.SegmentDescription(n, name, tissue, tissue, "MANUAL") for n, name in enumerate(labels, 1)]
    highdicom.seg.Segmentation(sources, values, kind, segments, uid(), 9, uid(), 1, "a", "b", "c", "d").save_as(path)
    return path


@pytest.mark.parametrize("heights", [None, [0, 1, 2, 3, 4, 5, 8, 11, 14, 17, 20, 23]], ids=["even", "uneven"])
@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_seg_lies_on_its_slices(tmp_path, kind, heights):
    slices = write_series(tmp_path / "ct", phantom(), heights=heights, FrameOfReferenceUID="1.2.7", SliceThickness=1)
    canvas, flags = read(slices, [write_seg(tmp_path / "s.dcm", slices, lump(), ["x", "y"], kind)], TWO)
    assert np.array_equal(canvas.as_stored(flags), np.array([0, 1, 3])[lump()])
    with pytest.raises(ImageError, match="has the segments 1 'x', 2 'y'"):
        read(slices, [tmp_path / "s.dcm"])
    with pytest.raises(ImageError, match="does not lie on its image's slices"):
        read(write_series(tmp_path / "other", phantom(), heights=2.5 * np.arange(12) + 40), [tmp_path / "s.dcm"], TWO)


def test_a_nifti_mask_may_be_stored_any_way_round_but_not_lie_elsewhere(tmp_path):
    scan = write_nifti(tmp_path / "scan.nii.gz", phantom(), "PIR")
    canvas, flags = read([scan], [write_nifti(tmp_path / "m.nii", lump(), "RAS")], TWO)
    stored = nibabel.load(write_nifti(tmp_path / "same.nii", np.array([0, 1, 3], "u1")[lump()], "PIR"))
    assert np.array_equal(canvas.as_stored(flags).T, stored.get_fdata())
    assert canvas.size_of(flags > 0) == (3 * 36, pytest.approx(3 * 36 * 2.5 * 0.8 * 0.5 / 1000), "mL")
    nibabel.Nifti1Image(lump().T, np.diag([0.5, 0.8, 2.5, 1])).to_filename(tmp_path / "flipped.nii")
    for mask, words in ("flipped.nii", "another affine"), (write_nifti(tmp_path / "s.nii", lump()[1:]), "11 × 20 × 24"):
        with pytest.raises(ImageError, match=words):
            read([scan], [tmp_path / mask], TWO)


def masks_found(folder, *names, table=None, **reading):
    for name in names:
        save(folder / name)
    if table:
        (folder / "labels.csv").write_text(table)
    listing = named_task("segmentation").labels.list_examples(folder, ReadOptions(**reading), None, ANY)
    found = {
        str(r.path).removeprefix(f"{folder}/"): [mask.path.removeprefix(f"{folder}/") for mask in r.path.masks]
        for r in listing.records
    }
    return found, listing.problems


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("images/1.jpg", ["masks/1.png"]),
        ("benign/1.jpg", ["benign/1_mask.png", "benign/1_mask_1.png"]),
        ("train/images/1.jpg", ["train/labels/1.png"]),
        ("train_images/1.jpg", ["train_masks/1_segmentation.png"]),
        ("imagesTr/1_0000.png", ["labelsTr/1.png"]),
        ("case/scan.png", ["case/mask.png"]),
    ],
)
def test_masks_are_found_beside_their_images(tmp_path, image, masks):
    others = [name.replace("1", "11", 1).replace("case", "other") for name in (image, masks[0])]
    found, problems = masks_found(tmp_path, image, *masks, *others)
    assert (sorted(found.values()), problems) == (sorted([masks, others[1:]]), [])


def test_a_column_names_masks_and_nothing_is_healthy_in_silence(tmp_path):
    table = "file,mask,mask_2\n1.png,a.png|b.png,c.png\n1.png,d.png,\n2.png,none,\n3.png,,\n4.png,lost.png,"
    names = [f"{name}.png" for name in "1234abcd"]
    found, problems = masks_found(tmp_path, *names, table=table)
    assert found == {"1.png": names[4:], "2.png": []}
    assert ["has no mask" in problems[0], "no such file" in problems[1]] == [True, True]
    assert masks_found(tmp_path, aliases={"": "none"})[0]["3.png"] == []
    assert "fits both" in masks_found(tmp_path / "two", "a/1.png", "a/2.png", "a/mask.png")[1][0]


def test_a_sample_stands_for_all_pixels_of_a_large_volume(tmp_path):
    truth = np.zeros((150, 20, 24), np.uint8)
    truth[20:120, 4:10, 6:12], truth[50:52, 5:7, 7:9] = 1, 2
    canvas, flags = read(
        [write_nifti(tmp_path / "i.nii", phantom(0, truth.shape))], [write_nifti(tmp_path / "m.nii", truth)], TWO
    )
    shown = canvas.nearest(flags, 150, 120)
    at, weights = drawn(shown, 512)
    assert weights @ (shown[at] & 1) == pytest.approx(np.mean(truth > 0), rel=0.02)
    assert (len(set(at[0])) <= 64, np.sum(shown[at] >> 1)) == (True, 128)


def test_the_surface_distance_is_in_millimetres():
    first, second = np.zeros((2, 1, 60, 60), bool)
    first[0, 10:40, 10:40] = second[0, 13:43, 10:40] = True
    assert surface_distance(first, second, (1, 0.5, 2)) == 1.5


@pytest.mark.parametrize("second", ["m/1.png", "1.png"])
def test_no_patient_s_file_is_another_s_mask(tmp_path, second):
    table = f"file,patient,mask,has_mask\n1.png,p,m/1.png,1\n2.png,q,{second},1"
    assert len(masks_found(tmp_path, "1.png", "2.png", "m/1.png", table=table)[1]) == 1
    with pytest.raises(UserError, match="has problems"):
        require_no_problems(named_task("segmentation").labels.list_examples(tmp_path, ReadOptions(), ["lesion"]))


def test_each_series_has_the_seg_that_refers_to_it(tmp_path):
    for name in "AB":  # An anonymiser gave both one StudyInstanceUID.
        slices = write_series(tmp_path / name, phantom(), PatientID=name, FrameOfReferenceUID="1.2.7", SliceThickness=1)
        write_seg(tmp_path / f"{name}.dcm", slices, lump(), ["Liver", "Mass"])
    listing = named_task("segmentation").labels.list_examples(tmp_path, ReadOptions(), None, Scope(VOLUME))
    assert {r.patient: [mask.path[-5:] for mask in r.path.masks] for r in listing.records} == {
        "A": ["A.dcm"],
        "B": ["B.dcm"],
    }
    canvas, flags = read(slices, [tmp_path / "B.dcm"], TWO)
    assert np.array_equal(canvas.as_stored(flags), np.array([0, 1, 3])[lump()])
    with pytest.raises(ImageError, match="2 'Mass'"):
        read(slices, [tmp_path / "B.dcm"], Structures(["liver", "tumour"]))


def test_what_could_be_misread_in_silence_is_not(tmp_path):
    image, organs = save(tmp_path / "i.png"), [save(tmp_path / "liver.png"), save(tmp_path / "spleen.png", BOX)]
    assert np.array_equal(read([image], organs, Structures(["liver"]))[1][0], DISC)
    blurred = ndimage.gaussian_filter(255.0 * DISC, 0.8).round()
    assert np.sum(read([image], [save(tmp_path / "m.png", blurred)])[1][0] != DISC) < 9
    with pytest.raises(ImageError, match="has the value 1 "):
        read([image], [save(tmp_path / "m.png", 255 * DISC + (ROWS == 38))])
    (exif := Image.Exif())[274] = 3
    with pytest.raises(ImageError, match="another EXIF rotation"):
        read([save(tmp_path / "turned.png", exif=exif)], organs[:1], Structures(["liver"]))
    problems = masks_found(tmp_path / "data", "1.png", "1_liver_mask.png", aliases={"": "none"})[1]
    assert "may pass for healthy" in problems[0]


@pytest.mark.parametrize(
    ("values", "written"),
    [
        ({"tumour": [2], "liver": [1, 2]}, [0, 2, 1, 2]),
        ({"tumour": [0], "liver": [9], "background": [255]}, [255, 0, 9, 9]),
        (None, [0, 1, 2, 2]),
    ],
)
def test_a_written_mask_means_what_the_study_declares(tmp_path, values, written):
    files = Files(save(tmp_path / "i.png", np.zeros((1, 4))))
    canvas = canvas_of(files, masked_source(files, IMAGE))
    content = write_mask(Structures(["tumour", "liver"], values), files, canvas, np.uint16([[[0, 1, 2, 3]]])).content
    assert np.asarray(Image.open(io.BytesIO(content))).tolist() == [written]


def test_a_slice_is_named_as_a_viewer_of_its_files_names_it(tmp_path):
    slices = write_series(tmp_path / "ct", phantom())
    names = [f"Instance {pydicom.dcmread(path).InstanceNumber}" for path in reversed(slices)]
    assert list(map(read(slices, [])[0].slice_name, range(12))) == names
    frames = pydicom.dcmread(write_enhanced(tmp_path / "ct.dcm", phantom())).PerFrameFunctionalGroupsSequence
    top = np.argmax([frame.PlanePositionSequence[0].ImagePositionPatient[2] for frame in frames])
    assert read([tmp_path / "ct.dcm"], [])[0].slice_name(0) == f"Frame {top + 1}"
    assert (
        read([write_nifti(tmp_path / "a.nii", phantom())], [])[0].slice_name(2) == "Axial slice 3 of 12 from the head"
    )
