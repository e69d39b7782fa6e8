"""Slides: one piece of tissue gives the same tiles in every format, and nothing but the slide's own pyramid is read."""

import shutil
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from dopafed_common.data import limits
from dopafed_common.data.example_types import EXAM, IMAGE, SLIDE
from dopafed_common.data.files import content_hash, files_under
from dopafed_common.data.images import decode
from dopafed_common.data.inspection import inspect, inspect_files
from dopafed_common.data.instances import Cut, Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import read_listing
from dopafed_common.data.read_options import AS_FOUND
from dopafed_common.data.records import Exam
from dopafed_common.data.slide_formats import is_slide_file
from dopafed_common.data.sources import as_strip
from dopafed_common.reports.heat_map import heat_map
from slides import BLUE, GLASS, PINK, drawing, save_dicom, save_ndpi, save_svs, save_tiff

PATCHES = [(112, 0, 336, 112, PINK), (224, 224, 336, 336, BLUE)]
PIXELS = drawing(PATCHES, side=448)
PER = SLIDE.with_cut(Cut(microns_per_pixel=1, image_size=112))
FORMS = {
    "SVS": lambda folder, *rest, **options: save_svs(folder / "a.svs", *rest, **options),
    "TIFF": lambda folder, *rest, **options: save_tiff(folder / "a.tif", *rest, **options),
    "NDPI": lambda folder, *rest, **options: save_ndpi(folder / "a.ndpi", *rest, **options),
    "DICOM": lambda folder, *rest, **options: save_dicom(folder / "a", *rest, **options),
}


def example(path):
    if not path.is_dir():
        return path
    return Exam("slide", tuple(file for file in files_under(path) if file.stem not in ("a", "b")))


def source_of(path, per=PER):
    (source,) = per.instance_sources(Files(example(path)))
    return source


def tiles_of(path, per=PER):
    return np.stack([tile.pixels for tile in source_of(path, per).instances(None, 16)])


def noise(seed, side):
    return np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)


@pytest.mark.parametrize("microns", [0.47, 2])
@pytest.mark.parametrize("form", FORMS)
def test_the_same_tissue_gives_the_same_tiles_at_any_resolution_and_in_any_format(tmp_path, form, microns):
    path = FORMS[form](tmp_path, drawing(PATCHES, 448, microns), microns)
    corners = np.array(source_of(path).boxes())[:, :2] * microns
    assert corners == pytest.approx(np.array([[112, 0], [224, 0], [224, 224]]), abs=1)
    assert 255 * tiles_of(path).mean(axis=(2, 3)) == pytest.approx(np.array([PINK, PINK, BLUE]), abs=6)


@pytest.mark.parametrize("form", FORMS)
def test_the_label_bears_on_nothing(tmp_path, form):
    """In the TIFF, this label has the shape and the size of the level that the thumbnail would be made from."""
    seen = []
    for number, label in enumerate([None, noise(1, 150), noise(2, 150)]):
        path = FORMS[form](tmp_path / str(number), PIXELS, label=label)
        source, (found,) = source_of(path), inspect([example(path)], per=SLIDE)
        surveyed = {one.pixels for one in found.files if one.squares}
        picture = heat_map([(source, range(3))], np.ones(3))
        seen.append((tiles_of(path).tobytes(), source.thumbnail(100).tobytes(), picture.tobytes(), surveyed))
    assert seen[0] == seen[1] == seen[2]


def test_a_label_that_cannot_be_decoded_does_no_harm(tmp_path):
    path = save_svs(tmp_path / "a.svs", PIXELS, label=noise(1, 150))
    before = tiles_of(path)
    for page in (1, 3, 4):
        spoil(path, page, 0)
    assert np.array_equal(tiles_of(path), before)


def spoil(path, page, tile):
    with tifffile.TiffFile(path) as tiff:
        start, size = tiff.pages[page].dataoffsets[tile], tiff.pages[page].databytecounts[tile]
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * size)


@pytest.mark.parametrize("form", FORMS)
def test_no_part_of_a_slide_is_read_as_an_image(tmp_path, form):
    FORMS[form](tmp_path, PIXELS, label=noise(1, 60))
    for number, file in enumerate(files_under(tmp_path)):
        path = file.rename(tmp_path / f"{number}.png")
        for per in (IMAGE, EXAM):
            with pytest.raises(ImageError, match="--per slide"):
                per.instances(Files(path), None, 16)
        with pytest.raises(ImageError, match="--per slide"):
            decode(path.read_bytes(), "upload")


def test_the_data_decides_the_type_and_labels_are_left_out(tmp_path):
    save_svs(tmp_path / "tumour/one.svs", PIXELS)
    save_dicom(tmp_path / "normal/two", PIXELS, label=noise(1, 60))
    for name in ("a.tif", "b.tif"):
        save_tiff(tmp_path / "normal/case" / name, PIXELS)
    (tmp_path / "tumour/one_macro.jpg").write_bytes(b"never decoded")
    listing = read_listing(tmp_path, AS_FOUND.without_patients())
    assert listing.per == "slide"
    assert sorted(len(record.path.files) for record in listing.records) == [1, 2, 2]
    assert [path.name for paths in listing.left_out.values() for path in paths] == ["a.dcm", "b.dcm", "one_macro.jpg"]
    with pytest.raises(ImageError, match="label, overview or thumbnail"):
        PER.instance_sources(Files(tmp_path / "normal/two/a.dcm"))


def test_an_ordinary_tiff_is_no_slide(tmp_path):
    tifffile.imwrite(tmp_path / "tiled.tif", np.zeros((1100, 1100), np.uint8), tile=(256, 256), resolution=(300, 300))
    tifffile.imwrite(tmp_path / "pages.tif", np.zeros((5, 64, 64), np.uint8), tile=(16, 16))
    assert not any(map(is_slide_file, files_under(tmp_path)))


def test_a_file_beside_a_dicom_slide_bears_on_nothing(tmp_path):
    folder = save_dicom(tmp_path / "own", PIXELS, series="1.2.3")
    files = Exam("own", (folder / "level0.dcm",))
    before = PER.instances(Files(files), None, 16)
    shutil.copy(save_dicom(tmp_path / "other", noise(1, 896), series="1.2.3") / "level1.dcm", folder / "level1.dcm")
    after = PER.instances(Files(files), None, 16)
    assert np.array_equal([one.pixels for one in before], [one.pixels for one in after])


def test_a_slide_that_changes_after_it_was_hashed_gives_no_tile(tmp_path):
    path = save_svs(tmp_path / "a.svs", PIXELS)
    tiles = source_of(path).stream(None, 16, range(3))
    next(tiles)
    save_svs(tmp_path / "b.svs", PIXELS[::-1]).replace(path)
    with pytest.raises(ImageError, match="changed while"):
        next(tiles)


def test_a_tile_that_cannot_be_decoded_is_that_slide_s_problem(tmp_path):
    path = save_svs(tmp_path / "a.svs", drawing(PATCHES, 448, 0.25), 0.25)
    spoil(path, 0, 8)
    source = source_of(path, SLIDE)
    with pytest.raises(ImageError, match=r"a\.svs cannot be decoded"):
        list(source.instances(None, 224))


def test_a_slide_is_hashed_as_a_stream_whatever_its_size(tmp_path, monkeypatch):
    path = save_svs(tmp_path / "a.svs", PIXELS)
    with path.open("ab") as file:
        file.truncate(2**26)
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    tiles_of(path)
    tracemalloc.start()
    (found,) = inspect([path], per=SLIDE)
    assert found.sha256 == content_hash(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_an_upload_is_read_from_memory(tmp_path):
    path = save_svs(tmp_path / "a.svs", PIXELS)
    expected, content = tiles_of(path), path.read_bytes()
    path.unlink()
    tiles = PER.instances(Files(tmp_path / "upload", lambda _: content), None, 16)
    assert np.array_equal([tile.pixels for tile in tiles], expected)


BAD = {
    "does not give the size of a pixel": lambda path: save_tiff(path, PIXELS, None),
    r"\(72 dpi\)": lambda path: save_tiff(path, PIXELS, 25_400 / 72),
    "much coarser": lambda path: save_tiff(path, PIXELS, 4),
    "no tissue": lambda path: save_tiff(path, drawing([(50, 50, 60, 60, BLUE)])),
    "is damaged": lambda path: path.write_bytes(b"no slide"),
    "no small level": lambda path: save_empty(path, 100_000, 512),
    "is stored in": lambda path: save_empty(path, 2**14, 2**14),
}


def save_empty(path, side, tile):
    tiles = iter([b""] * (-side // tile) ** 2)
    options = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER", "compression": "zlib"}
    tifffile.imwrite(path, tiles, shape=(side, side, 3), dtype=np.uint8, tile=(tile, tile), **options)


@pytest.mark.parametrize("words", BAD)
def test_a_slide_that_cannot_be_cut_says_why(tmp_path, words):
    BAD[words](tmp_path / "a.svs")
    with pytest.raises(ImageError, match=words):
        source_of(tmp_path / "a.svs")


def test_a_pyramid_may_lack_its_middle_levels(tmp_path):
    save_empty(tmp_path / "a.tif", 2**15, 512)
    tifffile.imwrite(tmp_path / "a.tif", PIXELS[::8, ::8], tile=(64, 64), subfiletype=1, append="force", metadata=None)
    assert source_of(tmp_path / "a.tif", SLIDE).count == pytest.approx(3 / 16 * (2**15 / 224) ** 2, rel=0.1)


def test_without_openslide_the_message_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    (found,) = inspect_files([save_tiff(tmp_path / "a.tif", PIXELS)])
    assert "pip install openslide-python openslide-bin" in str(found)


@pytest.mark.parametrize("glass", [GLASS, (255, 255, 255), (222, 226, 232)])
@pytest.mark.parametrize("stain", [(8, 20, 10), (20, 16, 3), (70, 100, 140), (120, 120, 120)])
def test_pale_and_other_stains_stay_beside_a_strong_one_and_padding_goes(tmp_path, glass, stain):
    patches = [*PATCHES, (0, 336, 448, 448, np.subtract(glass, stain)), (0, 0, 100, 330, (0, 0, 0))]
    path = save_tiff(tmp_path / "a.tif", drawing(patches, 448, 2, glass), 2)
    assert source_of(path).count == 3 + 4


@pytest.mark.parametrize(("microns", "size"), [(0.25, 16), (0.5, 224), (0.5, 200), (1, 224), (16, 1024)])
def test_the_catalogue_bounds_the_tiles_of_any_cut(tmp_path, microns, size):
    specks = [(x - 25, y - 25, x + 25, y + 25, PINK) for x in (100, 300) for y in (100, 400)]
    path = save_tiff(tmp_path / "a.tif", drawing(specks, 448))
    (found,), per = inspect_files([path]), SLIDE.with_cut(Cut(microns_per_pixel=microns, image_size=size))
    bound = per.bounds(SimpleNamespace(files=1, exams=1, views=1, slices=found.squares)).instances
    assert 0 < len(tiles_of(path, per) if size > 16 else source_of(path, per).boxes()) <= bound
    assert found.further_seconds > 0


def test_the_catalogue_counts_a_dicom_slide_once(tmp_path):
    found = list(inspect_files(files_under(save_dicom(tmp_path / "a", PIXELS))))
    (alone,) = inspect_files([save_svs(tmp_path / "a.svs", PIXELS)])
    assert sorted(one.squares for one in found) == [0, alone.squares]


def test_a_dicom_slide_may_list_more_tiles_than_a_header_holds(tmp_path, monkeypatch):
    path = save_dicom(tmp_path / "a", PIXELS) / "level0.dcm"
    dataset = pydicom.dcmread(path)
    dataset.PerFrameFunctionalGroupsSequence = [pydicom.Dataset() for _ in range(2000)]
    dataset.save_as(path)
    monkeypatch.setattr(limits, "MAX_HEADER", 2**13)
    assert len(read_listing(tmp_path).records[0].path.files) == 2


def save_tiles(folder, names, seed=0):
    folder.mkdir(parents=True)
    for number, name in enumerate(names):
        Image.fromarray(noise(seed + number, 8)).save(folder / f"{name}.png")
    return example(folder)


def test_folders_with_equal_tiles_differ_and_a_copy_does_not(tmp_path):
    folders = [save_tiles(tmp_path / str(number), "xyz", seed) for number, seed in enumerate([0, 1, 0])]
    first, second, copy = (set(found.pieces) for found in inspect(folders, per=SLIDE))
    assert first == copy
    assert not first & second


def test_a_large_image_is_no_ready_tile_and_a_server_s_strip_is_read(tmp_path):
    Image.new("RGB", (2000, 20), "red").save(tmp_path / "region.png")
    with pytest.raises(ImageError, match="a ready tile at most"):
        source_of(tmp_path / "region.png")
    (tmp_path / "strip").write_bytes(as_strip([np.zeros((3, 16, 16), np.float32)] * 5))
    assert len(tiles_of(tmp_path / "strip")) == 5


def reddest(picture):
    red, green, _ = np.asarray(picture).astype(int).transpose(2, 0, 1)
    rows, columns = np.nonzero(red - green > 120)
    return columns.mean() / picture.width, rows.mean() / picture.height


def test_the_heat_map_is_red_where_the_weight_is(tmp_path):
    source = source_of(save_svs(tmp_path / "a.svs", PIXELS))
    assert reddest(heat_map([(source, [0, 2])], np.array([0.9, 0.1]))) == pytest.approx((3 / 8, 1 / 8), abs=0.01)


@pytest.mark.parametrize("name", ["{x}_{y}", "TCGA-12_x{x}00_y{y}00", "s1 [y={y},x={x},w=1]", "row{y}_col{x}"])
def test_ready_tiles_lie_where_their_names_say(tmp_path, name):
    places = [(x, y) for x in (9, 10, 11) for y in (4, 5)]
    sources = SLIDE.instance_sources(Files(save_tiles(tmp_path / "a", [name.format(x=x, y=y) for x, y in places])))
    weights = np.array([source.paths[0].stem == name.format(x=11, y=4) for source in sources], float)
    assert reddest(heat_map([(source, [0]) for source in sources], weights)) == pytest.approx((5 / 6, 1 / 4), abs=0.01)
