"""Channels: which file is which, and that they come to lie on one grid, each on its own scale."""

import gzip
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

from dopafed_common.data.channel_matching import match_exam
from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.decoding.resampling import resampled
from dopafed_common.data.example_types import EXAM, VOLUME
from dopafed_common.data.files import files_under
from dopafed_common.data.headers import NOT_DICOM, Header, read_header
from dopafed_common.data.inspection import inspect_files
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.records import Exam, joint_hash
from dopafed_common.data.sequences import channel_named, takes_ct_window
from dopafed_common.errors import UserError
from dopafed_common.study.plan import Plan
from scans import SPACING, phantom, write_nifti, write_series

BRAIN = ("T1", "T1c", "T2", "FLAIR")
WINDOW = CtWindow(centre=40, width=400)
SCANS = [phantom(seed, lump=3 * seed) for seed in range(3)]
LPS = np.diag([-SPACING[2], -SPACING[1], SPACING[0], 1])

MEANINGS = {
    "T1": "case_t1|a-t1n|sub-1_ses-post_T1w|T1 pre contrast|T1 w/o contrast|T1 non-enhanced|T1 C SPINE|t1_c_spine|"
    "T1 post op|T1 POSTERIOR|AxT1FS|sT1W_3D_TFE|MP-RAGE|T1 FLAIR|T1 C-",
    "T1c": "case_t1ce|a-t1c|T1Gd|sub-1_ce-gad_T1w|AX T1 FS +C|T1WI C+|t1_mprage_sag_km|T1postGd|T1 with contrast|"
    "T1 VIBE portal",
    "T2": "a-t2w|AX T2 FS|t2_tse_tra",
    "FLAIR": "a-t2f|T2 TSE FLAIR|t2_tirm_dark-fluid|Flair post gad",
    None: "T2*|t2star|T2 STIR|T12 spine|cast1|seg",
}


@pytest.mark.parametrize("channels", [BRAIN, ("t1n", "t1ce", "T2-weighted", "t2f")])
def test_the_fields_spellings_mean_one_sequence(channels):
    for meaning, names in MEANINGS.items():
        expected = dict(zip(BRAIN, channels, strict=True)).get(meaning)
        assert {name: channel_named(name, channels) for name in names.split("|")} == dict.fromkeys(
            names.split("|"), expected
        )
    assert not any(channel_named(name, ["T1"]) for name in MEANINGS["T1c"].split("|"))
    assert not any(channel_named(name, ["T1c"]) for name in MEANINGS["T1"].split("|"))


def test_the_channel_with_most_words_is_meant():
    assert channel_named("ax_T2_fs", ["T2", "T2 FS"]) == "T2 FS"
    assert channel_named("T1 FS post", ["T1", "T1 FS"]) is None
    assert channel_named("case7_DWI_b-800", ["b80", "b800", "ADC"]) == "b800"
    assert channel_named("case7_precontrast", ["pre-contrast", "post-contrast"]) == "pre-contrast"
    assert [channel_named(name, ["CT", "PET"]) for name in ("pet_ct_7_suv", "a__PT", "pt_7")] == ["PET", "PET", None]


@pytest.mark.parametrize("channels", [["T1", "t1w"], ["T1c", "T1 post"], ["b 800", "B800"], ["ignore"], ["a,b"], ["-"]])
def test_a_study_needs_channels_that_can_be_told_apart(channels):
    with pytest.raises(UserError, match="channels"):
        Plan().changed({"model.per": "volume", "model.channels": channels})


def test_a_ct_window_is_for_the_channels_that_are_ct():
    def windowed(*channels):
        return [name for name in channels if takes_ct_window(name, channels)]

    assert windowed("CT", "PET", "FDG", "T1", "MR") == ["CT"]
    assert windowed("NCCT", "CTA", "venous") == ["NCCT", "CTA", "venous"]
    assert windowed("early", "late", "SUV") == ["early", "late"]


def assigned(names, channels=BRAIN, aliases=None, own=(), headers=None):
    exam = Exam("case", tuple(map(Path, names.split())), channels=own)
    found = match_exam(exam, lambda path: (headers or {}).get(str(path), NOT_DICOM), channels, aliases or {})
    return {str(path): ",".join(held) for path, held in zip(found.files, found.channels, strict=True)}


def test_a_file_is_known_by_an_alias_its_dataset_its_header_or_its_name():
    assert assigned("a_t1.nii a_t1ce.nii.gz a_adc.nii") == {"a_t1.nii": "T1", "a_t1ce.nii.gz": "T1c"}
    assert assigned("a_0000.nii a_0002.nii") == {"a_0000.nii": "T1", "a_0002.nii": "T2"}
    assert assigned("a_0000.nii a_0001.nii", own=(("FLAIR",), ("DAPI",))) == {"a_0000.nii": "FLAIR"}
    assert assigned("a_0000.nii a_0001.nii", own=(("0000",), ("0001",))) == {"a_0000.nii": "T1", "a_0001.nii": "T1c"}
    assert assigned("a_t1_fs_post.nii", own=(("t1",),)) == {"a_t1_fs_post.nii": "T1c"}
    assert assigned("scan_0001.nii") == {"scan_0001.nii": ""}
    aliases = {"dunkel": "flair", "*/km/*": "T1gd", "*_t2.nii": "ignore"}
    assert assigned("a_dunkel.nii x/km/t1.nii a_t2.nii", aliases=aliases) == {
        "a_dunkel.nii": "FLAIR",
        "x/km/t1.nii": "T1c",
    }
    headers = {
        "1": Header(series="1", is_slice=True, modality="CT", description="PET CT WB"),
        "2": Header(series="2", is_slice=True, modality="PT", description="WB CT AC"),
        "3": Header(series="2", is_slice=True, modality="PT", description="WB CT AC"),
        "4": Header(series="4", is_slice=True, modality="MR", description="MRAC PET UTE"),
    }
    assert assigned("1 2 3 4", ("CT", "PET"), headers=headers) == {"1": "CT", "2": "PET", "3": "PET"}


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("a_t1.nii a_T1w.nii", "2 candidates for the channel 'T1': 'a_t1.nii' and 'a_T1w.nii'"),
        ("a_dwi.nii", "none of the study's channels"),
        ("one.nii two.nii", "none of the study's channels"),
        ("a_0000.nii a_0004.nii", "numbered up to 0004"),
    ],
)
def test_an_exam_that_cannot_be_matched_is_a_problem(names, words):
    with pytest.raises(ImageError, match=f"{words}.*--channel-alias"):
        assigned(names)


def source_at(folder, channels, aliases=None, per=VOLUME):
    exam = match_exam(Exam("case", tuple(sorted(files_under(folder)))), read_header, channels, aliases or {})
    (source,) = per.instance_sources(Files(exam))
    return source


def alone(path, window=None):
    return VOLUME.instance_sources(Files(path))[0].volume(window).voxels


def save(path, voxels, affine):
    path.parent.mkdir(exist_ok=True)
    nibabel.Nifti1Image(voxels.astype(np.float32), affine).to_filename(path)
    return path


def test_channels_are_turned_alike_and_a_missing_one_is_zeros(tmp_path):
    paths = write_nifti(tmp_path / "t2.nii", SCANS[0], "RAS"), write_nifti(tmp_path / "flair.nii", 9 * SCANS[1], "SLA")
    channels = source_at(tmp_path, BRAIN).volume(None).channels
    assert [one.any() for one in channels] == [False, False, True, True]
    assert all(np.array_equal(one, alone(path)) for one, path in zip(channels[2:], paths, strict=True))


def test_a_ball_lies_at_one_place_whatever_grid_it_came_on(tmp_path):
    def ball(shape, affine):
        places = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
        return np.exp(-np.sum((places - [14, 20, 25]) ** 2, axis=-1) / 60)

    fine = np.diag([1.0, 1, 1, 1])
    turn = nibabel.eulerangles.euler2mat(0.4, 0.2, -0.3)
    oblique = nibabel.affines.from_matvec(turn @ np.diag([-2.0, 2, 3]), [20, 20, 20] - turn @ [-30, 30, 30])
    save(tmp_path / "ct.nii", ball((40, 40, 40), fine), fine)
    save(tmp_path / "pet.nii", 5000 * ball((30, 30, 20), oblique), oblique)
    ct, pet = source_at(tmp_path, ("CT", "PET")).volume(None).channels
    middles = [np.tensordot(np.indices(one.shape), one, 3) / one.sum() for one in (ct, pet)]
    assert np.abs(middles[0] - middles[1]).max() < 0.1
    assert np.abs(ct - pet).max() < 0.15

    save(tmp_path / "pet.nii", ball((40, 40, 40), fine), nibabel.affines.from_matvec(np.eye(3), [0, 0, 38]))
    with pytest.raises(ImageError, match=r"do not overlap in space.*CT and PET"):
        source_at(tmp_path, ("CT", "PET")).volume(None)


def test_resampling_fills_each_voxels_box_and_nothing_beyond():
    voxels = np.broadcast_to(np.float32([1, 3]), (2, 2, 2))
    onto = nibabel.affines.from_matvec(np.diag([1, 1, 0.5]), [0, 0, -0.75])
    assert resampled(voxels, np.eye(4), (1, 1, 6), onto).ravel().tolist() == [0, 1, 1.5, 2.5, 3, 0]
    assert resampled(voxels, np.eye(4), (1, 1, 6), onto, order=0).ravel().tolist() == [0, 1, 1, 3, 3, 0]


def test_a_ct_window_leaves_the_other_channels_alone(tmp_path):
    ct, pet = write_nifti(tmp_path / "a" / "ct.nii", SCANS[0]), write_nifti(tmp_path / "a" / "suv.nii", SCANS[1])
    write_series(tmp_path / "b" / "1", SCANS[0])
    write_series(tmp_path / "b" / "2", SCANS[1], Modality="PT")
    for folder in "ab":
        channels = source_at(tmp_path / folder, ("CT", "PET")).volume(WINDOW).channels
        assert np.allclose(channels, [alone(ct, WINDOW), alone(pet)], atol=1e-5)


def test_a_cache_key_covers_which_file_is_which(tmp_path):
    write_nifti(tmp_path / "a.nii", SCANS[0])
    write_nifti(tmp_path / "b.nii", SCANS[1])
    ways = [(("CT", "PET"), "CT", "PET"), (("CT", "PET"), "PET", "CT"), (("T1", "T2"), "T1", "T2"), (BRAIN, "T1", "T2")]
    keys = [source_at(tmp_path, channels, {"a": a, "b": b}).keys(WINDOW)[0] for channels, a, b in ways]
    assert len(set(keys)) == len(ways)


def write_4d(path, step=1):
    path.parent.mkdir()
    if path.suffix == ".nrrd":
        is_first = path.stem == "interleaved"
        sizes, steps = "24 20 12", "(0.5,0,0) (0,0.8,0) (0,0,2.5)"
        sizes, steps = (f"3 {sizes}", f"none {steps}") if is_first else (f"{sizes} 3", f"{steps} none")
        header = f"NRRD0004\ntype: short\nsizes: {sizes}\nspace: LPS\nspace directions: {steps}\nencoding: gzip\n\n"
        path.write_bytes(header.encode() + gzip.compress(np.stack(SCANS, -is_first).astype("<i2").tobytes()))
    else:
        voxels = np.stack(SCANS).T
        image = nibabel.Nifti1Image(voxels[:, :, :, None] if path.stem == "vector" else voxels, LPS)
        image.header.set_xyzt_units("mm", "sec")
        image.header["pixdim"][4] = step
        image.to_filename(path)
    return path


@pytest.mark.parametrize("name", ["case.nii.gz", "vector.nii", "interleaved.nrrd", "stacked.nrrd"])
def test_a_fourth_axis_is_the_same_as_a_file_for_each_channel(tmp_path, name):
    paths = [write_nifti(tmp_path / f"{number}.nii", scan) for number, scan in enumerate(SCANS)]
    path = write_4d(tmp_path / "4d" / name)
    assert np.array_equal(source_at(path.parent, BRAIN[:3]).volume(None).channels, list(map(alone, paths)))
    chosen = source_at(path.parent, ("T1", "T2"), {"*": "T2,ignore,T1"}).volume(None).channels
    assert np.array_equal(chosen, [alone(paths[2]), alone(paths[0])])
    whole, *parts = inspect_files([path, *paths])
    assert whole.pixels == joint_hash(part.pixels for part in parts)


def test_a_fourth_axis_is_never_guessed_at(tmp_path):
    path = write_4d(tmp_path / "plain" / "case.nii")
    with pytest.raises(ImageError, match=r"4-D series of 3 volumes.*--channels"):
        alone(path)
    with pytest.raises(ImageError, match="holds 3 channels, and is taken for 4"):
        source_at(path.parent, BRAIN)
    with pytest.raises(ImageError, match="holds 3 channels, and is taken for 1"):
        source_at(write_4d(tmp_path / "named" / "dwi.nii").parent, ("DWI", "ADC", "T2"))
    timed = write_4d(tmp_path / "timed" / "case.nii", step=2.2).parent
    with pytest.raises(ImageError, match="in time"):
        source_at(timed, BRAIN[:3])
    assert len(source_at(timed, ("early", "late"), {"*": "early,ignore,late"}).volume(None).channels) == 2


def test_images_of_one_size_are_channels_too(tmp_path):
    planes = np.random.default_rng(0).integers(256, size=(3, 8, 8), dtype=np.uint8)
    for number, plane in enumerate(planes):
        Image.fromarray(plane).save(tmp_path / f"cell_000{number}.png")
    stains = "DAPI", "GFP", "RFP"
    (instance,) = source_at(tmp_path, stains, per=EXAM).instances(None, 8)
    assert np.allclose(instance.pixels, planes / 255)
    with pytest.raises(ImageError, match="--per exam"):
        source_at(tmp_path, stains)
    Image.fromarray(planes[0, :4]).save(tmp_path / "cell_0002.png")
    with pytest.raises(ImageError, match="8 × 4 and 8 × 8 pixels"):
        source_at(tmp_path, stains, per=EXAM).instances(None, 8)
