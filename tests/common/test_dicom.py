import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.pixels import apply_windowing, convert_color_space

from dicoms import item, table, write_dicom
from dopafed import UserError, load_image
from dopafed_common.data.listing import list_examples, read_listing
from dopafed_common.data.read_options import ReadOptions

RAMP = np.linspace(0, 1, 32 * 48).reshape(32, 48)
COLOURS = np.stack([RAMP, 1 - RAMP, RAMP[:, ::-1] ** 2], axis=2)
TWELVE, EIGHT = np.rint(RAMP * 4095).astype(np.uint16), np.rint(RAMP * 255).astype(np.uint8)
RGB = np.rint(COLOURS * 255).astype(np.uint8)
SIGNED = TWELVE.astype(np.int16) - 2048
CT = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": 0, "WindowWidth": 100}
LOSSLESS = [
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
]


@pytest.fixture
def shown(tmp_path):
    def load(pixels, *syntax, ct_window=None, **tags):
        return load_image(write_dicom(tmp_path / "IM1", pixels, *syntax, **tags), ct_window=ct_window)

    return load


def assert_shows(image, expected, within=0.003):
    assert (image.shape, image.dtype) == ((32, 48, 3), np.float32)
    assert np.abs(image - expected.reshape(32, 48, -1)).max() < within


@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("pixels", [TWELVE, SIGNED], ids=["unsigned", "signed"])
def test_every_syntax_gives_the_middle_frame(shown, syntax, pixels):
    frames = np.stack([pixels[::-1], pixels, pixels[:, ::-1]])
    assert_shows(shown(frames, syntax, frames=True), RAMP)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.RLELossless, uid.JPEGLSLossless])
def test_colour(shown, syntax):
    assert_shows(shown(RGB, syntax), COLOURS)


def test_colour_in_other_forms(shown):
    assert_shows(shown(RGB, PlanarConfiguration=1), COLOURS)
    assert_shows(shown(RGB.astype(np.uint16) * 257), COLOURS)
    assert_shows(shown(RGB, uid.JPEG2000Lossless, PhotometricInterpretation="YBR_RCT"), COLOURS)
    assert_shows(
        shown(convert_color_space(RGB, "RGB", "YBR_FULL"), PhotometricInterpretation="YBR_FULL"), COLOURS, 0.01
    )
    assert_shows(shown(RGB, uid.JPEGBaseline8Bit, PhotometricInterpretation="YBR_FULL"), COLOURS, 0.03)


@pytest.mark.parametrize("scale", [257, 1])
def test_a_palette_whether_or_not_it_fills_its_words(shown, scale):
    levels, tags = np.arange(256), {}
    for colour, entries in (("Red", levels), ("Green", 255 - levels), ("Blue", 0 * levels)):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{colour}PaletteColorLookupTableData"] = (entries * scale).astype("<u2").tobytes()
    assert_shows(shown(EIGHT, PhotometricInterpretation="PALETTE COLOR", **tags), COLOURS * (1, 1, 0))


def test_greys_without_a_window(shown):
    assert_shows(shown(TWELVE, uid.JPEGExtended12Bit, BitsStored=12), RAMP, 0.01)
    assert_shows(shown(EIGHT // 2), RAMP / 2, 0.005)
    assert_shows(shown(TWELVE // 4 + 300), RAMP)
    assert_shows(shown(TWELVE | (TWELVE % 2 << 14), BitsStored=12), RAMP)
    assert_shows(shown(SIGNED & 0xFFF, BitsStored=12), RAMP)
    assert_shows(shown(TWELVE, RescaleSlope=-2, RescaleIntercept=5), 1 - RAMP)
    assert_shows(shown(TWELVE, WindowCenter=0, WindowWidth=0), RAMP)
    corner = np.arange(RAMP.size).reshape(RAMP.shape) == 5
    assert_shows(shown(np.where(corner, -30000, SIGNED), PixelPaddingValue=-30000), RAMP * ~corner)


@pytest.mark.parametrize(
    "tags",
    [
        {"PhotometricInterpretation": "MONOCHROME1"},
        {"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
        {"PresentationLUTShape": "INVERSE"},
    ],
)
def test_an_inverse_picture_is_inverted_once_and_after_its_window(shown, tags):
    assert_shows(shown(TWELVE, WindowCenter=1024, WindowWidth=2048, **tags), 1 - (2 * RAMP).clip(0, 1))


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_the_first_window_is_applied_after_the_rescale_as_pydicom_does(shown, function):
    window = {"WindowCenter": [40, 900], "WindowWidth": [20, 100], "VOILUTFunction": function}
    plain = item(PhotometricInterpretation="MONOCHROME2", BitsStored=8, PixelRepresentation=0, **window)
    expected = apply_windowing(TWELVE * 0.01 + 20, plain) / 255
    assert_shows(shown(TWELVE, RescaleSlope=0.01, RescaleIntercept=20, **window), expected, 1e-5)


def test_lookup_tables(shown):
    curve = np.linspace(0, 1, 4096) ** 2
    assert_shows(shown(TWELVE, VOILUTSequence=table(curve * 4095, bits=12), WindowCenter=1, WindowWidth=5), RAMP**2)
    assert_shows(shown(SIGNED, ModalityLUTSequence=table(curve * 9000, first=-2048)), RAMP**2)
    half = table(np.linspace(0, 65535, 2048), first=-2048)
    assert_shows(shown(SIGNED, uid.ImplicitVRLittleEndian, VOILUTSequence=half), (2 * RAMP).clip(0, 1))


def test_an_enhanced_file_has_its_settings_by_frame(shown):
    scaling = item(PixelValueTransformationSequence=[item(RescaleSlope=2, RescaleIntercept=0)])
    windows = [item(FrameVOILUTSequence=[item(WindowCenter=w / 2, WindowWidth=w)]) for w in (10, 4096, 10)]
    groups = {"SharedFunctionalGroupsSequence": [scaling], "PerFrameFunctionalGroupsSequence": windows}
    assert_shows(shown(np.stack([TWELVE] * 3), frames=True, **groups), (2 * RAMP).clip(0, 1))


def test_a_studys_window_replaces_the_files_for_ct_alone(shown):
    lung = ((TWELVE - 1024.0 + 1350) / 1500).clip(0, 1)
    assert_shows(shown(TWELVE, ct_window=(-600, 1500), **CT), lung)
    assert np.array_equal(shown(TWELVE, ct_window=(-600, 1500), **CT | {"Modality": "MR"}), shown(TWELVE, **CT))
    with pytest.raises(UserError, match="does not give its Hounsfield units"):
        shown(TWELVE, ct_window=(40, 400), Modality="CT")


@pytest.mark.parametrize("units", ["HU", "", "hu", "Hounsfield Units", "Houndsfield Unit"])
def test_hounsfield_units_have_several_spellings(shown, units):
    named = shown(TWELVE, ct_window=(40, 400), RescaleType=units, **CT)
    assert np.array_equal(named, shown(TWELVE, ct_window=(40, 400), **CT))


@pytest.mark.parametrize("units", ["US", "MGML", "Z_EFF", "HU_MOD"])
@pytest.mark.parametrize("place", ["top", "frame", "table"])
def test_ct_in_other_units_takes_no_ct_window(shown, place, units):
    scaling, lookup = {"RescaleSlope": 1, "RescaleIntercept": 0, "RescaleType": units}, table(np.arange(4096))
    lookup[0].ModalityLUTType = units
    tags = {
        "top": scaling,
        "frame": {"SharedFunctionalGroupsSequence": [item(PixelValueTransformationSequence=[item(**scaling)])]},
        "table": {"ModalityLUTSequence": lookup},
    }[place]
    assert_shows(shown(TWELVE, Modality="CT", **tags), RAMP)
    with pytest.raises(UserError, match=f"Type is '{units}', and not Hounsfield units"):
        shown(TWELVE, ct_window=(40, 400), Modality="CT", **tags)


@pytest.mark.parametrize("start", [128, 132, None])
def test_a_file_needs_no_preamble_and_no_meta_information(tmp_path, start):
    content = write_dicom(tmp_path / "a.png", TWELVE, uid.ImplicitVRLittleEndian).read_bytes()
    (tmp_path / "b").write_bytes(content[start or 144 + int.from_bytes(content[140:144], "little") :])
    assert_shows(load_image(tmp_path / "b"), RAMP)


def test_what_is_no_image_is_called_what_it_is(shown, tmp_path):
    with pytest.raises(UserError, match="is a segmentation, not an image"):
        shown(EIGHT, SOPClassUID=uid.SegmentationStorage)
    report = pydicom.dcmread(write_dicom(tmp_path / "a", EIGHT, SOPClassUID=uid.BasicTextSRStorage))
    del report.PixelData
    report.save_as(tmp_path / "a")
    with pytest.raises(UserError, match="'Basic Text SR Storage', not an image"):
        load_image(tmp_path / "a")
    with pytest.raises(UserError, match="more than the limit of 178,956,970 pixels"):
        shown(EIGHT, Rows=20000, Columns=20000)


@pytest.mark.parametrize("syntax", [*LOSSLESS, uid.JPEGExtended12Bit], ids=lambda syntax: syntax.keyword)
def test_a_file_that_is_cut_short_gives_no_picture(tmp_path, syntax):
    content = write_dicom(tmp_path / "a", np.random.default_rng(0).permuted(TWELVE), syntax).read_bytes()
    for lost in (40, 400, len(content) - 300):
        (tmp_path / "cut").write_bytes(content[:-lost])
        with pytest.raises(UserError, match="cut"):
            load_image(tmp_path / "cut")


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_a_stream_that_is_larger_than_its_header_says_is_not_decoded(shown, syntax, monkeypatch):
    for decoder in ("jpeg_decode", "jpegls_decode", "jpeg2k_decode"):
        monkeypatch.setattr(f"imagecodecs.{decoder}", None)
    with pytest.raises(UserError, match="not of the size"):
        shown(TWELVE, syntax, Rows=8, Columns=8)


def test_a_deflated_file_is_measured_before_it_is_unpacked(shown, monkeypatch):
    monkeypatch.setattr("dopafed_common.data.decoding.dicom_file.MAX_INFLATED", 2000)
    with pytest.raises(UserError, match="unpacks to more"):
        shown(TWELVE, uid.DeflatedExplicitVRLittleEndian)


def test_the_header_names_the_patient_unless_something_else_does(tmp_path):
    def patients(**reading):
        return [record.patient for record in read_listing(tmp_path, ReadOptions(**reading)).records]

    for name, patient in (("a/x_1", "007"), ("a/y_2", "7 "), ("b/y_3", "007")):
        write_dicom(tmp_path / name, EIGHT, PatientID=patient)
    (tmp_path / "a" / "DICOMDIR").touch()
    assert patients() == ["007", "7", "007"]
    assert patients(patient_pattern="^(.)_") == ["x", "y", "y"]
    assert patients(patient_column="none") == [None] * 3
    write_dicom(tmp_path / "b" / "z_4", EIGHT, PatientID="")
    assert "z_4' has no patient in DICOM's PatientID" in list_examples(tmp_path).problems[0]
    (tmp_path / "labels.csv").write_text("file,label\nx_1,a\ny_2,b\n")
    assert patients() == ["007", "7"]
    (tmp_path / "labels.csv").write_text("file,label,patient\nx_1,a,p\ny_2,b,p\n")
    assert patients() == ["p", "p"]
