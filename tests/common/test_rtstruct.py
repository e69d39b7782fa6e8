"""RTSTRUCT contours become the voxels whose centres they enclose, and a mask finds the channel that it was drawn on."""

import io

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import FileMetaDataset, uid
from scipy.spatial.transform import Rotation

from dicoms import item, write_dicom
from dopafed_common.data.example_types import ANY, VOLUME
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.masks import rtstruct
from dopafed_common.data.masks.canvas import canvas_of, masked_source, slices_of
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import Structures
from dopafed_common.data.masks.writing import write_mask
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Exam, Mask
from dopafed_common.tasks.segmentation import SegmentationLabels
from scans import phantom, write_nifti

SHAPE, CORNER = (4, 12, 14), np.array([-5.0, 7, -30])
AXIAL = np.array([[0, 0, 2.5], [0, 0.8, 0], [0.5, 0, 0]])
"""The steps from slice to slice, from row to row and from column to column."""
IDS = {"PatientID": "P1", "StudyInstanceUID": "1.2.3"}


def series(folder, steps=AXIAL, heights=range(SHAPE[0]), number="1.2.4"):
    lengths = np.linalg.norm(steps, axis=1)
    tags = {"Modality": "MR", "SOPClassUID": uid.MRImageStorage, "SeriesInstanceUID": number, **IDS}
    tags |= {"FrameOfReferenceUID": "1.2.7", "PixelSpacing": lengths[1:].round(6).tolist()}
    tags["ImageOrientationPatient"] = (steps / lengths[:, None])[:0:-1].round(8).ravel().tolist()
    pixels = np.arange(SHAPE[1] * SHAPE[2], dtype=np.uint16).reshape(SHAPE[1:])
    places = [(CORNER + height * steps[0]).round(5).tolist() for height in heights]
    return [write_dicom(folder / f"{n}.dcm", pixels, ImagePositionPatient=at, **tags) for n, at in enumerate(places)]


def box(height, top, left, bottom, right):
    """The contour around these rows and columns, which end before `bottom` and `right`."""
    return np.array([[height, top, left], [height, top, right], [height, bottom, right], [height, bottom, left]]) - [
        0,
        0.5,
        0.5,
    ]


def structure_set(path, rois, steps=AXIAL, kind="CLOSED_PLANAR", frame="1.2.7", of="1.2.4", is_explicit=False):
    def contour(corners):
        data = (CORNER + np.asarray(corners) @ steps).round(3).ravel().tolist()
        return item(ContourGeometricType=kind, NumberOfContourPoints=len(corners), ContourData=data)

    found = item(Modality="RTSTRUCT", SOPClassUID=uid.RTStructureSetStorage, SOPInstanceUID=uid.generate_uid(), **IDS)
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=of)])
    found.ReferencedFrameOfReferenceSequence = [item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])]
    found.StructureSetROISequence = [
        item(ROINumber=n, ROIName=name, ReferencedFrameOfReferenceUID=frame) for n, name in enumerate(rois)
    ]
    found.ROIContourSequence = [
        item(ReferencedROINumber=n, ContourSequence=list(map(contour, own))) for n, own in enumerate(rois.values())
    ][::-1]
    found["ROIContourSequence"].is_undefined_length = is_explicit
    found.file_meta = FileMetaDataset()
    found.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if is_explicit else uid.ImplicitVRLittleEndian
    found.save_as(path, enforce_file_format=True)
    return path


def read(images, mask, *names, **exam):
    files = Files(Exam("e", tuple(images), (Mask(str(mask)),), **exam))
    canvas = canvas_of(files, masked_source(files, VOLUME))
    return canvas.as_stored(read_masks(files.source.masks, files, canvas, Structures(names or ["GTV"]))[0])


RING = np.zeros(SHAPE, np.uint16)
RING[1, 1:10, 2:11], RING[1, 3:8, 4:9], RING[1, 5, 6], RING[3, 9:, 11:] = 1, 0, 1, 1
OUTER, HOLE, OTHERS = box(1, 1, 2, 10, 11), box(1, 3, 4, 8, 9), [box(1, 5, 6, 6, 7), box(3, 9, 11, 30, 30)]
KEYHOLE = np.concatenate([OUTER, OUTER[:1], HOLE[:1], HOLE[::-1]])


@pytest.mark.parametrize(
    ("contours", "turn", "options"),
    [
        ([OUTER, HOLE], (0, 0, 0), {}),
        ([OUTER, HOLE, OUTER], (90, 0, 0), {"kind": "CLOSEDPLANAR_XOR", "is_explicit": True}),
        ([KEYHOLE], (20, -35, 110), {}),
    ],
)
def test_holes_and_islands_on_slices_in_any_direction(tmp_path, contours, turn, options):
    steps = Rotation.from_euler("xyz", turn, degrees=True).apply(AXIAL * [[-1], [1], [-1]])
    mask = structure_set(tmp_path / "rs.dcm", {"GTV": contours + OTHERS}, steps, **options)
    assert np.array_equal(read(series(tmp_path, steps), mask), RING)


def test_uneven_slices_and_a_converted_image(tmp_path):
    mask = structure_set(tmp_path / "rs.dcm", {"GTV": [box(5, 2, 3, 4, 6)]})
    found = read(series(tmp_path, heights=[0, 1, 2, 3, 5, 7, 9, 11]), mask)
    assert found[4, 2:4, 3:6].sum() == found.sum() == 6
    affine = np.diag([-1, -1, 1, 1]) @ np.block([[AXIAL.T, CORNER[:, None]], [0, 0, 0, 1]])
    nibabel.Nifti1Image(np.ones(SHAPE, np.int16), affine).to_filename(tmp_path / "turned.nii")
    mask = structure_set(tmp_path / "rs.dcm", {"GTV": [OUTER, HOLE, *OTHERS]})
    assert np.array_equal(read([tmp_path / "turned.nii"], mask).T, RING)


def test_a_contour_traced_through_voxel_centres_gives_its_mask_back(tmp_path):
    contours = [[[0, 2, 2], [0, 2, 6], [0, 6, 2]], [[2, 3, 3], [2, 3, 5]]]
    found = read(series(tmp_path), structure_set(tmp_path / "rs.dcm", {"GTV": contours}))
    assert found.sum(axis=(1, 2)).tolist() == [15, 0, 3, 0]


def test_an_roi_whose_frame_of_reference_the_file_does_not_list_is_in_its_only_one(tmp_path):
    mask = structure_set(tmp_path / "rs.dcm", {"GTV": [HOLE]})
    stale = pydicom.dcmread(mask)
    stale.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = "1.9"
    stale.save_as(mask)
    assert read(series(tmp_path), mask).sum() == 25
    stale.ReferencedFrameOfReferenceSequence.append(item(FrameOfReferenceUID="1.9"))
    stale.save_as(mask)
    with pytest.raises(ImageError, match="another frame of reference"):
        read(series(tmp_path), mask)


def test_only_the_rois_that_a_study_names_are_read(tmp_path):
    series(tmp_path / "mr")
    rois = {"BODY": [box(0.5, 0, 0, 12, 14)], "gtv": [HOLE], "GTV 2": [OUTER], "Node": [], "ignore": [OTHERS[0]]}
    structure_set(tmp_path / "rs.dcm", rois)

    def sizes(*classes, **aliases):
        task = SegmentationLabels(None)
        (record,) = task.list_examples(tmp_path, ReadOptions(aliases=aliases), classes, ANY).records
        return [size.pixels for size in task.inspect(record, classes, VOLUME)[1].values()]

    assert sizes("GTV", "node") == sizes("GTV", "liver", liver="unknown") == sizes("GTV", "a", a="none") == [24, 0]
    assert sizes("tumour", GTV_2="tumour") == [80]
    for classes in (["lesion"], ["GTV", "liver"]):
        with pytest.raises(ImageError, match=f"has no ROI named '{classes[-1]}', only 'BODY', 'gtv'"):
            sizes(*classes)
    structure_set(tmp_path / "rs.dcm", {"GTV-1": [HOLE]})
    assert sizes("lesion") == [25]
    structure_set(tmp_path / "rs.dcm", {"GTV_Mass_MR_T1": [HOLE]})
    assert sizes("lesion") == sizes("GTV mass") == [25]
    for roi, structure in (("BODY", "lesion"), ("Parotid_R", "Parotid_L"), ("PTV_60", "PTV_70")):
        structure_set(tmp_path / "rs.dcm", {roi: [HOLE]})
        with pytest.raises(ImageError, match="has no ROI named"):
            sizes(structure)


@pytest.mark.parametrize(
    ("contour", "options", "words"),
    [
        (box(1.4, 1, 1, 5, 5), {}, "does not lie on its image's slices"),
        (OUTER + np.eye(4, 3), {}, "does not lie on its image's slices"),
        (box(4, 1, 1, 5, 5), {}, "outside its image"),
        (OUTER, {"kind": "OPEN_PLANAR"}, "encloses nothing"),
        (OUTER, {"frame": "1.2.8"}, "another frame of reference"),
        (OUTER, {"of": "1.2.5"}, "another series"),
        (np.tile(OUTER, (5, 1)), {}, "limit of 16 points"),
        (np.tile(box(1, 0, 0, 10**6, 10**6), (2, 1)), {}, "longer than the limit"),
    ],
)
def test_contours_that_do_not_fit_are_refused(tmp_path, monkeypatch, contour, options, words):
    monkeypatch.setattr(rtstruct, "MAX_POINTS", 16)
    with pytest.raises(ImageError, match=words):
        read(series(tmp_path), structure_set(tmp_path / "rs.dcm", {"GTV": [contour]}, **options))


@pytest.mark.parametrize("is_explicit", [False, True])
def test_a_file_that_is_cut_short_is_never_an_empty_mask(tmp_path, is_explicit):
    images = series(tmp_path)
    mask = structure_set(tmp_path / "rs.dcm", {"BODY": [OUTER], "GTV": [OUTER, HOLE]}, is_explicit=is_explicit)
    content = mask.read_bytes()
    for lost in range(2, 600, 46):
        mask.write_bytes(content[:-lost])
        with pytest.raises(ImageError):
            read(images, mask)


def test_a_mask_is_brought_over_from_the_channel_that_it_was_drawn_on(tmp_path):
    coarse = AXIAL * [[1], [3], [3]]
    first, second = series(tmp_path / "a"), series(tmp_path / "b", coarse, number="1.2.5")
    images, channels = first + second, {"declared": ("T1", "T2"), "channels": (("T1",),) * 4 + (("T2",),) * 4}
    expected, drawn = np.zeros((2, *SHAPE), np.uint8)
    expected[2, 2:8, 5:8], drawn[2, 1:3, 2] = 1, 1
    mask = structure_set(tmp_path / "rs.dcm", {"GTV": [box(2, 1, 2, 3, 3)]}, coarse, of="1.2.5")
    assert np.array_equal(read(images, mask, **channels), expected)
    assert np.array_equal(read(images, mask), drawn)

    def nifti(steps, voxels):
        affine = np.diag([-1, -1, 1, 1]) @ np.block([[steps.T, CORNER[:, None]], [0, 0, 0, 1]])
        nibabel.Nifti1Image(voxels, affine).to_filename(tmp_path / "mask.nii")
        return tmp_path / "mask.nii"

    assert np.array_equal(read(images, nifti(coarse, drawn), **channels), expected)
    with pytest.raises(ImageError, match="another affine"):
        read(images, nifti(2 * AXIAL, drawn), **channels)
    with pytest.raises(ImageError, match="outside the first channel"):
        read(images, nifti(coarse, np.roll(drawn, 6, axis=2)), **channels)
    with pytest.raises(ImageError, match="--channels"):
        read(images, tmp_path / "mask.nii")

    files = Files(Exam("e", tuple(images), **channels))
    canvas, pixels = slices_of(files, masked_source(files, VOLUME), None, 16)
    assert pixels.shape == (4, 3, 16, 16)
    written = write_mask(Structures(["GTV"]), files, canvas, canvas.from_stored(np.uint16(expected), canvas.geometry))
    assert pydicom.dcmread(io.BytesIO(written.content)).ReferencedSeriesSequence[0].SeriesInstanceUID == "1.2.4"
    (tmp_path / "seg.dcm").write_bytes(written.content)
    swapped = channels | {"declared": ("T2", "T1")}
    assert np.array_equal(read(images, tmp_path / "seg.dcm", **swapped), drawn)


@pytest.mark.parametrize(
    ("images", "mask", "chosen"),
    [
        (["1_t1.nii", "1_flair.nii"], "1_flair_mask.nii", 1),
        (["T1/1.nii", "T2/1.nii"], "masks/T2/1.nii.gz", 1),
        (["1_t1.nii", "1_t1_gd.nii"], "1_t1_mask.nii", 0),
        (["1_t1.nii", "1_t1_gd.nii"], "1_t1_gd_mask.nii", 1),
        (["1_t1.nii", "1_t1_gd.nii"], "1_seg.nii", None),
    ],
)
def test_a_study_without_channels_takes_the_sequence_that_the_mask_names(tmp_path, images, mask, chosen):
    paths = [write_nifti(tmp_path / "t1" / name, phantom()) for name in images]
    files = Files(Exam("e", tuple(paths), (Mask(str(tmp_path / "t1" / mask)),)))
    if chosen is None:
        with pytest.raises(ImageError, match="--channels"):
            masked_source(files, VOLUME)
    else:
        assert masked_source(files, VOLUME).paths == [paths[chosen]]
