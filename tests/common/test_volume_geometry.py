"""One scan gives one array, whatever its format, padding and tilt, or a problem that names the cause."""

import nibabel
import numpy as np
import pydicom
import pytest

from dicoms import write_dicom
from dopafed import load_image
from dopafed_common.data.decoding import nifti
from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.example_types import VOLUME
from dopafed_common.data.files import files_under
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.masks.canvas import Canvas
from dopafed_common.data.records import Exam
from scans import AXIAL, phantom, write_itk, write_nifti, write_series, write_spect

SCAN = phantom(shape=(6, 20, 24), lump=4)


def volume(path, window=None):
    (piece,) = VOLUME.instance_sources(Files(Exam("e", tuple(files_under(path))) if path.is_dir() else path))
    return piece.volume(window)


def write_slices(folder, heights, scan=None, each=None, **tags):
    """`each` has the tags that differ from slice to slice."""
    usual = {"Modality": "CT", "RescaleIntercept": 0, "ImageOrientationPatient": AXIAL, "PixelSpacing": [0.8, 0.5]}
    for number, height in enumerate(heights):
        own = {"ImagePositionPatient": [0, 0, height]} | {key: one[number] for key, one in (each or {}).items()}
        write_dicom(folder / f"{number:02}", SCAN[0] if scan is None else scan[number], **usual | tags | own)
    return folder


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
@pytest.mark.parametrize(("packed", "order"), [(False, "<"), (True, ">")])
def test_nrrd_and_metaimage_are_read_like_nifti(tmp_path, name, packed, order):
    found, plain = (
        volume(write_itk(tmp_path / name, SCAN, packed, order)),
        volume(write_nifti(tmp_path / "a.nii", SCAN)),
    )
    assert np.array_equal(found.voxels, plain.voxels)
    assert np.allclose(found.geometry.corners, plain.geometry.corners, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("a.nrrd", b"# A comment", b"data file: b.raw", "in another file"),
        ("a.mha", b"LOCAL", b"b.raw", "in another file"),
        ("a.nrrd", b"sizes: ", b"sizes: 2 ", "4-D"),
        ("a.nrrd", b"space: ", b"content: ", "how it lies in the patient"),
        ("a.nrrd", b"type: ", b"content: ", "no field 'type'"),
        ("a.mha", b"24 20 6", b"24 20 7", "cut short"),
        ("a.mha", b"24 20 6", b"24 20 5", "more voxels"),
        ("a.mha", b"24 20 6", b"9000 9000 9000", "limits are"),
    ],
)
def test_a_header_that_cannot_be_used_says_why(tmp_path, name, old, new, words):
    path = write_itk(tmp_path / name, SCAN, packed=True)
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(ImageError, match=words):
        volume(path)


@pytest.mark.parametrize("window", [None, CtWindow(centre=-600, width=1500)])
def test_padding_is_air_whether_or_not_it_is_declared(tmp_path, window):
    plain = SCAN.copy()
    plain[:, :4] = -1000
    expected = volume(write_nifti(tmp_path / "plain.nii", plain), window).voxels
    low, high = plain.copy(), plain.copy()
    low[:, :2], high[:, :2] = -3024, 4000
    heights = 2.5 * np.arange(6)
    for path in (
        write_slices(tmp_path / "high", heights, high, PixelPaddingValue=4000),
        write_slices(tmp_path / "undeclared", heights, low),
        write_nifti(tmp_path / "low.nii", low, "SAL"),
    ):
        assert np.abs(volume(path, window).voxels - expected).max() < 1e-5


def test_values_that_only_look_like_padding_stay(tmp_path):
    phase = write_nifti(tmp_path / "phase.nii", np.arange(-1440, 1440, dtype=np.int16).reshape(SCAN.shape))
    assert np.array_equal(volume(phase).voxels, nifti.volume(phase.read_bytes(), None).voxels)
    water = write_slices(tmp_path / "water", 2.5 * np.arange(6), SCAN, PixelPaddingValue=0)
    assert (SCAN == 0).any()
    assert np.array_equal(volume(water).voxels, volume(write_nifti(tmp_path / "a.nii", SCAN)).voxels)


def test_spect_has_its_orientation_with_the_detector(tmp_path):
    found, plain = volume(write_spect(tmp_path / "a", SCAN)), volume(write_nifti(tmp_path / "a.nii", SCAN))
    assert np.array_equal(found.voxels, plain.voxels)
    assert np.allclose(found.geometry.corners, plain.geometry.corners, atol=1e-5)
    backwards = write_spect(tmp_path / "b", SCAN[::-1], SpacingBetweenSlices=-2.5)
    assert np.array_equal(volume(backwards).voxels, plain.voxels)
    for words, options in {
        "holds no volume": {"kind": "TOMO"},
        "4-D": {"kind": "RECON GATED TOMO", "SliceVector": [1, 2, 3, 1, 2, 3]},
        "without an ImageOrientationPatient": {"DetectorInformationSequence": []},
    }.items():
        with pytest.raises(ImageError, match=words):
            volume(write_spect(tmp_path / "c", SCAN, **options))


def test_a_tilted_scan_has_one_size_as_dicom_and_as_nifti(tmp_path):
    cosine, sine = 0.8, 0.6
    write_series(tmp_path / "ct", SCAN, ImageOrientationPatient=[1, 0, 0, 0, cosine, -sine])
    affine = np.diag([-0.5, -0.8 * cosine, 2.5, 1])
    affine[2, 1] = -0.8 * sine
    nibabel.Nifti1Image(SCAN.T, affine).to_filename(tmp_path / "ct.nii")
    for found in map(volume, (tmp_path / "ct", tmp_path / "ct.nii")):
        assert [axis.length for axis in found.axes] == pytest.approx([15 * cosine, 16, 12])
        canvas = Canvas.of_volume(found.geometry)
        assert canvas.size_of(np.ones(canvas.shape, bool)).amount == pytest.approx(SCAN.size * cosine / 1000)


def test_a_qform_and_an_sform_must_agree_on_left_and_right(tmp_path):
    image = nibabel.Nifti1Image(SCAN.T, np.eye(4))
    image.set_qform(np.diag([-1, -1, 1, 1]), 1, update_affine=False)
    image.to_filename(tmp_path / "turned.nii")
    assert volume(tmp_path / "turned.nii").voxels.shape == SCAN.shape
    image.set_qform(np.diag([-1, 1, 1, 1]), 1, update_affine=False)
    image.to_filename(tmp_path / "mirrored.nii")
    with pytest.raises(ImageError, match="opposite handedness"):
        volume(tmp_path / "mirrored.nii")


FIRST, PASSES, NUMBERS = [0, 4, 8, 12, 16], {"AcquisitionNumber": [1] * 5 + [2] * 5}, {"InstanceNumber": range(10)}


@pytest.mark.parametrize(("shift", "each"), [(10, PASSES), (10, NUMBERS), (2, PASSES), (12, PASSES), (0.5, {})])
def test_two_acquisitions_over_one_region_are_named(tmp_path, shift, each):
    with pytest.raises(ImageError, match="two acquisitions that overlap"):
        volume(write_slices(tmp_path, FIRST + [height + shift for height in FIRST], each=each, SliceThickness=4))


@pytest.mark.parametrize(
    ("heights", "each", "length"),
    [
        (FIRST + [height + 2 for height in FIRST], PASSES | NUMBERS | {"SliceThickness": [2] * 10}, 20),
        (range(0, 20, 2), PASSES | {"SliceThickness": [4] * 10}, 20),
        ([0, 2.5, 5, 7.5, 12.5, 20, 27.5], {"SliceThickness": [2.5] * 4 + [7.5] * 3}, 32.5),
        ([0, 2.5, 5, 7.5, 12.5, 20, 27.5, 35, 42.5], {}, 47.5),
        ([0, 4, 8, 9, 16, 23], {"SliceThickness": [4] * 3 + [7] * 3}, 28.5),
    ],
    ids=["interleaved", "two slabs", "thicker", "wider steps", "short join"],
)
def test_ordinary_series_are_one_volume(tmp_path, heights, each, length):
    assert volume(write_slices(tmp_path, heights, each=each)).axes[0].length == pytest.approx(length)


@pytest.mark.parametrize("lost", [2, 7])
def test_a_slice_is_missed_in_either_of_two_thicknesses(tmp_path, lost):
    heights, thickness = [0, 2.5, 5, 7.5, 10, 15, 22.5, 30, 37.5, 45], [2.5] * 5 + [7.5] * 5
    del heights[lost], thickness[lost]
    with pytest.raises(ImageError, match="missing slices"):
        volume(write_slices(tmp_path, heights, each={"SliceThickness": thickness}))


def test_slices_that_are_shifted_sideways_are_named(tmp_path):
    positions = [[9 * (number > 2), 0, number] for number in range(6)]
    with pytest.raises(ImageError, match="shifted against each other"):
        volume(write_slices(tmp_path, range(6), each={"ImagePositionPatient": positions}))


@pytest.mark.parametrize("kind", ["MOSAIC", "VFRAME", "ND"])
def test_a_mosaic_is_named(tmp_path, kind):
    path = write_dicom(tmp_path / "a", SCAN[0], ImageType=["ORIGINAL", "PRIMARY", kind])
    if kind == "ND":
        dataset = pydicom.dcmread(path)
        dataset.private_block(0x19, "SIEMENS MR HEADER", create=True).add_new(0x0A, "US", 4)
        dataset.save_as(path)
    with pytest.raises(ImageError, match="is a mosaic"):
        volume(path)
    with pytest.raises(ImageError, match="is a mosaic"):
        load_image(path)
