"""Files that claim too much are refused, and those within the limits are read, in a process with capped memory."""

import hashlib
import io
import json
import os
import re
import struct
import threading
import zipfile

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from bombs import PIXEL_DATA, array, deflated_dicom, dicom, field, png, tiff, with_frame, xlsx, zipped
from capped import GIB, run_script
from dicoms import table, write_dicom
from dopafed_common.data.decoding.dicom_file import open_dicom
from dopafed_common.data.images import as_png, decode, pixel_hash, resized
from dopafed_common.data.limits import MAX_MEMORY, within_budget
from dopafed_common.data.parallel import in_parallel

MEGABYTE = bytes(2**20)
MEMORY, HEADER = "limit of 2 GiB of memory", "header of more than the limit of 8 MiB"


def outcomes(gibibytes, *paths):
    return json.loads(run_script("bombs.py", gibibytes, *paths))


def assert_refused(folder, cases):
    for name, (content, _) in cases.items():
        if content is not None:
            (folder / name).write_bytes(content)
    found = outcomes(1, *(folder / name for name in cases))
    assert {name: found[name] for name, (_, words) in cases.items() if not re.search(words, str(found[name]))} == {}


def test_images_that_claim_too_much_are_refused(tmp_path):
    def made(*syntax, **tags):
        return dicom(tmp_path / "sample", *syntax, **tags)

    def inflating(**runs):
        return deflated_dicom(tmp_path / "sample", **runs)

    palette = {"PhotometricInterpretation": "PALETTE COLOR"}
    for colour in ("Red", "Green", "Blue"):
        palette[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        segments = np.array([0, 1, 5] + [1, 65535, 5] * 9000, "<u2")
        palette[f"Segmented{colour}PaletteColorLookupTableData"] = segments.tobytes()
    blocks = bytearray(imagecodecs.jpeg2k_encode(np.zeros((16, 16), np.uint8), codecformat="j2k"))
    struct.pack_into(">8I", blocks, 8, 4000, 4000, 0, 0, 4000, 4000, 0, 0)
    style = blocks.index(b"\xff\x52")
    blocks[style : style + 14] = b"\xff\x52\0\x0d\x01\0\0\x01\0\0\0\0\0\x01\0"
    runs = struct.pack("<16L", 1, 64, *[0] * 14) + b"\x81\0" * 2**23
    Image.new("L", (1, 70_000)).save(thin := io.BytesIO(), "PNG")
    empty_items = (b"\xfe\xff\x00\xe0" + bytes(4)) * 2**17
    cases = {
        "colour.png": (png(13_000), MEMORY),
        "thin.png": (thin.getvalue(), "side of more than the limit of 65,535"),
        "tile.tif": (tiff(_322=40_000, _323=40_000), MEMORY),
        "pixels.dcm": (inflating(pixels=[(field(0x7FE00010, b"OB", 10**9), 1), (MEGABYTE, 1000)]), "512 MiB"),
        "items.dcm": (inflating(before=[(field(0x52009230, b"SQ", 2**26), 1), (empty_items, 64)]), HEADER),
        "fields.dcm": (inflating(before=[(MEGABYTE, 400)]), HEADER),
        "values.dcm": (inflating(before=[(field(0x00281050, b"UN", 2**26), 1), (b"1\\" * 2**19, 64)]), HEADER),
        "colour.dcm": (made(uid.JPEGLSLossless, Rows=13_000, Columns=13_000, SamplesPerPixel=3), MEMORY),
        "frames.dcm": (made(NumberOfFrames=10**9), "less than expected"),
        "runs.dcm": (with_frame(made(uid.RLELossless), runs), "unpacks to far more than its header says"),
        "blocks.dcm": (with_frame(made(uid.JPEG2000Lossless, Rows=4000, Columns=4000), bytes(blocks)), MEMORY),
        "palette.dcm": (made(**palette), "palette of far more"),
    }
    assert_refused(tmp_path, cases)


def test_tables_and_texts_that_claim_too_much_are_refused(tmp_path):
    for name in ("large.csv", "large.toml"):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, 4 * GIB)
    one_image = {"train_images.npy": array((1, 4, 4))}
    long_string, its_uses = b"<si><t>%s</t></si>" % (b"a" * 10**5), b"<row>%s</row>" % (b'<c t="s"><v>2</v></c>' * 3000)
    cases = {
        "claims.npz": (zipped({"train_images.npy": array((10**9, 28, 28))}), "holds only 16 bytes"),
        "many.npz": (zipped({"train_images.npy": array((2**24, 1, 1), 16)}), "limit of 1,048,576 images"),
        "empty.npz": (zipped({"train_images.npy": array((10**9, 0, 0))}), "no rows or no columns"),
        "labels.npz": (zipped(one_image | {"train_labels.npy": array((1, 2**25), 32)}), "limit of 16,777,216 labels"),
        "method.npz": (zipped(one_image, zipfile.ZIP_BZIP2), "packed by a method"),
        "strings.xlsx": (xlsx(strings=[(b"<si><t>a</t></si>" * 2**16, 250)]), "limit of 256 MiB"),
        "cells.xlsx": (xlsx(rows=[(b"<row>%s</row>" % (b"<c/>" * 2**14), 1100)]), "limit of 16,777,216 XML elements"),
        "row.xlsx": (xlsx(rows=[(b"<row>", 1), (b"<c/>" * 2**16, 150), (b"</row>", 1)]), "limit of 1 GiB of memory"),
        "text.xlsx": (xlsx(strings=[(b"<si><t>", 1), (b"a" * 2**20, 9), (b"</t></si>", 1)]), "limit of 1 MiB"),
        "shared.xlsx": (xlsx([(its_uses, 9)], [(long_string, 1)]), "limit of 268,435,456 characters"),
        "styles.xlsx": (xlsx(styles=[(b"<xf/>" * 2**16, 90)]), "more styles"),
        "far-row.xlsx": (xlsx(rows=[(b'<row r="2000000000"><c><v>1</v></c></row>', 1)]), "limit of 1,048,576 rows"),
        "far-cell.xlsx": (xlsx(rows=[(b'<row><c r="ZZZ2"><v>1</v></c></row>', 9)]), "limit of 16,384 columns"),
        "number.xlsx": (xlsx(rows=[(b"<row><c><v>%s</v></c></row>" % (b"9" * 400), 1)]), "cell A2 that is too large"),
        "large.csv": (None, "limit of 256 MiB"),
        "rows.csv": (b"file,label\n" + b"a\n" * 2**23, "limit of 4,194,304 rows"),
        "cells.csv": (b"file,label\na" + b"," * 2**26, "33,554,432 cells"),
        "wide.csv": (b"file,label" + b",x" * 16_000 + b"\n" * 10**6, "33,554,432 cells"),
        "large.toml": (None, "limit of 4 MiB"),
        "key.toml": (b"a." * 10**5 + b"a = 1", "nested too deeply"),
    }
    assert_refused(tmp_path, cases)


def test_eight_threads_read_large_images_within_one_budget(tmp_path):
    for number in range(8):
        (tmp_path / f"{number}.png").write_bytes(png(6400))
    black = hashlib.sha256()
    for _ in range(6400):
        black.update(bytes(12 * 6400))
    found = outcomes(2.75, tmp_path)
    assert found[tmp_path.name] == [black.hexdigest()] * 8
    assert found["peak"] < MAX_MEMORY + GIB // 4


def test_a_deflated_file_is_unpacked_only_as_far_as_it_is_needed(tmp_path):
    padded = [(field(0x7FE00010, b"OB", 256) + bytes(256) + field(0xFFFCFFFC, b"OB", 2**31), 1), (MEGABYTE, 2048)]
    assert decode(deflated_dicom(tmp_path / "a", pixels=padded), "a").pixels.shape == (16, 16, 1)
    file = io.BytesIO(deflated_dicom(tmp_path / "a", pixels=[(field(0x7FE00010, b"OB", 2**31), 1), (MEGABYTE, 2048)]))
    assert open_dicom(file, header_only=True).PatientID == "p"
    assert file.tell() < len(file.getvalue()) / 10


def test_a_large_private_field_does_not_count_as_header(tmp_path):
    before, mark, after = dicom(tmp_path / "a").partition(PIXEL_DATA)
    content = before + field(0x00291010, b"OB", 2**24) + bytes(2**24) + mark + after
    assert decode(content, "a").pixels.shape == (16, 16, 1)


def test_work_that_fails_beside_other_work_is_tried_again_alone():
    running, both_started = set(), threading.Barrier(2, timeout=30)

    def job(number):
        attempts = []

        def work(_):
            running.add(number)
            try:
                attempts.append(len(running))
                if len(attempts) == 1:
                    both_started.wait()
                    raise MemoryError
                return attempts[-1]
            finally:
                running.remove(number)

        return 2**20, lambda: within_budget(work)

    assert list(in_parallel(map(job, range(2)), threads=2)) == [1, 1]


def test_files_that_wait_for_a_thread_are_bounded_too():
    given = []

    def jobs():
        for number in range(20):
            given.append(number)
            yield GIB, lambda number=number: number

    assert [len(given) - done for done in in_parallel(jobs(), threads=8)] == [1] * 20


@pytest.mark.parametrize("kind", ["L", "RGBA", "P", "deep", "table"])
def test_a_picture_is_the_same_in_bands_as_whole(tmp_path, monkeypatch, kind):
    values, path = np.random.default_rng(0).integers(0, 256, (23, 10, 4), np.uint8), tmp_path / "a"
    if kind == "table":
        write_dicom(path, values[..., 0], VOILUTSequence=table(np.arange(256) ** 2))
    else:
        Image.fromarray(values).convert("I" if kind == "deep" else kind).save(path, "TIFF" if kind == "deep" else "PNG")

    def seen():
        pixels = decode(path.read_bytes(), "a").pixels
        return pixels.tobytes(), pixel_hash(pixels), resized(pixels, 8).tobytes(), as_png(pixels)

    whole = seen()
    monkeypatch.setattr("dopafed_common.data.decoding.pixels._BAND_PIXELS", 50)
    assert seen() == whole


@pytest.mark.parametrize("is_big", [False, True])
def test_the_frames_of_a_tiff_file_are_counted(is_big):
    first, *others = (Image.new("L", (4, 4)) for _ in range(3))
    first.save(content := io.BytesIO(), "TIFF", save_all=True, append_images=others, big_tiff=is_big)
    assert decode(content.getvalue(), "a").frames == 3
