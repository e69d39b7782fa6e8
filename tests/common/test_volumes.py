"""Volumes: one scan gives one input in every form, and a broken series is named."""

import gzip
import shutil
import tracemalloc

import nibabel
import numpy as np
import pytest
from pydicom import uid

from dicoms import write_dicom
from dopafed_common.data.decoding import volume
from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.example_types import EXAM, IMAGE, VOLUME
from dopafed_common.data.files import files_under
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import read_listing
from dopafed_common.data.records import Exam
from dopafed_common.data.sources import as_strip
from scans import SPACING, phantom, write_enhanced, write_nifti, write_sagittal, write_series

SCAN, WINDOW = phantom(lump=9), CtWindow(centre=40, width=400)


def files_at(path):
    return Files(Exam("exam", tuple(files_under(path))) if path.is_dir() else path)


def seen(path, window=None, per=VOLUME, size=32):
    return np.stack([view.pixels for view in per.instances(files_at(path), window, size)])


def series(folder, *arguments, scan=SCAN, **options):
    write_series(folder, scan, *arguments, **options)
    return folder


FORMS = {
    "lossless JPEG": lambda folder: series(folder, uid.JPEGLosslessSV1),
    "sagittal slices": lambda folder: write_sagittal(folder, SCAN),
    "enhanced": lambda folder: write_enhanced(folder / "ct", SCAN),
    "enhanced JPEG 2000": lambda folder: write_enhanced(folder / "ct", SCAN, uid.JPEG2000Lossless),
    "older frames": lambda folder: write_dicom(
        folder / "ct",
        SCAN,
        frames=True,
        Modality="CT",
        RescaleIntercept=0,
        SpacingBetweenSlices=2.5,
        PixelSpacing=[0.8, 0.5],
    ),
    "NIfTI": lambda folder: write_nifti(folder / "ct.nii", SCAN, "RAS"),
    "turned NIfTI": lambda folder: write_nifti(folder / "ct.nii.gz", SCAN.astype(np.float32), "IRA"),
    "NIfTI 2": lambda folder: write_nifti(folder / "ct.nii.gz", SCAN, "PSL", nibabel.Nifti2Image),
}


@pytest.mark.parametrize("side", [256, 7])
@pytest.mark.parametrize("form", FORMS)
def test_one_scan_gives_one_input_in_every_form(tmp_path, monkeypatch, form, side):
    monkeypatch.setattr(volume, "MAX_KEPT_SIDE", side)
    plain, other = series(tmp_path / "plain"), FORMS[form](tmp_path / "other")
    for window in (None, WINDOW):
        assert np.abs(seen(other, window) - seen(plain, window)).max() < 1e-4
    assert np.abs(seen(plain) - seen(plain, WINDOW)).max() > 0.1


def test_the_views_are_upright_and_in_proportion(tmp_path):
    scan = np.zeros((12, 20, 24), np.int16)
    scan[9:, :5, :6] = 100  # At the head, the front and the patient's right.
    axial, coronal, sagittal = seen(series(tmp_path, scan=scan), size=60)[:, 0]

    def box(picture):
        return [(int(places.min()), int(places.max()) + 1) for places in np.nonzero(picture > 0.5)]

    # The scan is 30 mm high, 16 mm deep and 12 mm wide.
    assert np.allclose(
        [box(axial), box(coronal), box(sagittal)],
        [[(0, 15), (7, 18)], [(0, 15), (18, 24)], [(0, 15), (14, 22)]],
        atol=1,
    )


def test_a_volume_has_one_scale_which_a_gain_and_a_bright_voxel_do_not_change(tmp_path):
    bright = 7 * SCAN.astype(np.float32)
    bright[0, 0, 0] = 1e7
    ((plain,), (other,)) = (
        VOLUME.instance_sources(Files(write_nifti(tmp_path / f"{n}.nii", s))) for n, s in enumerate([SCAN, bright])
    )
    voxels = plain.volume(None).voxels
    assert np.abs(other.volume(None).voxels - voxels).mean() < 0.005
    assert voxels[0].mean() > 1.5 * voxels[-1].mean()  # Slices scaled one by one would be alike.
    assert plain.volume(WINDOW).voxels[-1, 0, 0] == pytest.approx((SCAN[0, 0, 0] + 160) / 399, abs=1e-5)


def test_slices_of_two_thicknesses_keep_their_places(tmp_path):
    fine = np.repeat(phantom(shape=(10, 20, 24)), 2, axis=0)
    kept, heights = [*range(10), *range(10, 20, 2)], [*range(10), *np.arange(10.5, 20, 2)]
    mixed = seen(series(tmp_path / "mixed", scan=fine[kept], heights=heights), WINDOW)
    assert np.abs(mixed - seen(series(tmp_path / "fine", scan=fine, heights=range(20)), WINDOW)).mean() < 0.01
    assert np.abs(mixed - seen(series(tmp_path / "even", scan=fine[kept], heights=range(15)), WINDOW)).mean() > 0.03


def test_a_broken_series_is_named_with_its_files(tmp_path):
    def refused(name, change, words):
        paths = write_series(tmp_path / name, SCAN, SeriesInstanceUID="1.2.4")
        change(paths, tmp_path / name)
        with pytest.raises(ImageError, match=words.format(*(path.name for path in paths))):
            seen(tmp_path / name)

    def more(scan=SCAN[:1], **tags):
        return lambda _, folder: write_series(folder / "more", scan, SeriesInstanceUID="1.2.4", **tags)

    refused("gap", lambda paths, _: paths[5].unlink(), "missing slices: {4} and {6} are 5 mm apart")
    refused("gaps", lambda paths, _: [paths[n].unlink() for n in (5, 7)], "missing slices")
    refused("twice", lambda paths, folder: shutil.copy(paths[3], folder / "z"), "repeated slices .1.: {3} and z")
    refused("time", more(SCAN), "4-D series")
    refused("turned", more(ImageOrientationPatient=[0, 1, 0, 0, 0, -1]), "mixed orientations")
    refused("sizes", more(SCAN[:1, :9], heights=[-2.5]), "different sizes")


def test_a_nifti_file_that_cannot_be_used_says_why(tmp_path):
    whole = write_nifti(tmp_path / "whole.nii", SCAN).read_bytes()
    header = nibabel.Nifti1Header(whole[:348])
    header.set_data_shape((2000, 2000, 2000))
    packed = bytearray(gzip.compress(whole))
    packed[-8] ^= 1
    cases = {
        "limits are 8,192": header.binaryblock + whole[348:],
        "cut short": whole[:-100],
        "cut short.": gzip.compress(whole)[:-300],
        "CRC": bytes(packed),
        "4-D series of 3": nibabel.Nifti1Image(np.ones((4, 4, 4, 3), np.int16), np.eye(4)).to_bytes(),
        "no volume": nibabel.Nifti1Image(np.ones((4, 4), np.int16), np.eye(4)).to_bytes(),
        "not finite": nibabel.Nifti1Image(np.full((4, 4, 4), np.inf, np.float32), np.eye(4)).to_bytes(),
    }
    for words, content in cases.items():
        (tmp_path / "bad.nii").write_bytes(content)
        with pytest.raises(ImageError, match=f"bad.nii .*{words}"):
            seen(tmp_path / "bad.nii")
    with pytest.raises(ImageError, match="is a volume"):
        seen(tmp_path / "whole.nii", per=IMAGE)


def test_an_exam_has_its_pictures_loops_and_volumes(tmp_path):
    series(tmp_path / "ct")
    write_dicom(
        tmp_path / "loop",
        np.arange(20 * 16, dtype=np.uint8).reshape(20, 4, 4),
        frames=True,
        FrameTime=30,
        SliceThickness=1,
    )
    write_dicom(tmp_path / "xray", SCAN[0])
    names = [view.name for view in EXAM.instances(files_at(tmp_path), None, 16)]
    assert names[-3] == "ct: axial slices 1 to 12 of 12 from the head"
    assert names[:-3] == [*(f"loop: frame {number}" for number in (2, 4, 7, 9, 12, 14, 17, 19)), "xray"]
    assert np.array_equal(seen(tmp_path), seen(tmp_path / "ct"))
    with pytest.raises(ImageError, match="holds no volume"):
        seen(tmp_path / "loop")


def test_a_strip_carries_the_views_and_no_dicom(tmp_path):
    views = seen(series(tmp_path / "ct"))
    (tmp_path / "strip").write_bytes(strip := as_strip(list(views)))
    assert np.abs(seen(tmp_path / "strip") - views).max() < 1 / 255
    (tmp_path / "strip").write_bytes(strip[: strip.index(b"\x89PNG")] + (tmp_path / "ct" / "IM0").read_bytes())
    with pytest.raises(ImageError, match="does not hold a PNG"):
        seen(tmp_path / "strip")


def test_medmnist_volumes_are_read_as_axial_cubes(tmp_path):
    scans = np.random.default_rng(0).integers(256, size=(2, 5, 6, 7), dtype=np.uint8)
    np.savez_compressed(tmp_path / "set.npz", train_images=scans, train_labels=[[0], [1]])
    listing = read_listing(tmp_path / "set.npz")
    (piece,) = VOLUME.instance_sources(Files(listing.records[1].path))
    assert listing.per == "volume"
    assert np.abs(255 * piece.volume(None).voxels - scans[1]).max() < 4


def test_a_long_series_is_never_in_memory_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(volume, "MAX_KEPT_SIDE", 16)
    scan = phantom(shape=(200, 128, 128))
    series(tmp_path / "ct", scan=scan, heights=SPACING[0] * np.arange(200))
    seen(series(tmp_path / "small"))  # The imports.
    tracemalloc.start()
    try:
        seen(tmp_path / "ct")
        assert tracemalloc.get_traced_memory()[1] < scan.nbytes
    finally:
        tracemalloc.stop()


def test_a_series_in_other_units_takes_no_ct_window(tmp_path):
    iodine = series(tmp_path, RescaleType="MGML")
    assert seen(iodine).any()
    with pytest.raises(ImageError, match="not Hounsfield units"):
        seen(iodine, WINDOW)
