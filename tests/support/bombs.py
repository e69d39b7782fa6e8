"""Small files that claim to be huge. As a script, it reads files under a cap and prints what became of each.

python tests/support/bombs.py GIB PATH...
"""

import io
import json
import struct
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import openpyxl
from numpy.lib import format as npy
from pydicom import uid

from capped import GIB, cap, peak_memory
from dicoms import write_dicom
from dopafed_common.data import parallel
from dopafed_common.data.inspection import all_readable, inspect
from dopafed_common.data.listing import list_examples
from dopafed_common.errors import UserError
from dopafed_common.study.file import read_plan

PIXEL_DATA = b"\xe0\x7f\x10\x00"
_MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'


def deflated(*runs):
    """Each run is some bytes and how often they repeat. They are packed once, so a gigabyte takes no time."""
    packer, parts = zlib.compressobj(wbits=-zlib.MAX_WBITS), []
    for content, times in runs:
        parts.append((packer.compress(content) + packer.flush(zlib.Z_FULL_FLUSH)) * times)
    return b"".join(parts) + packer.flush()


def png(side, channels=3):
    """Black, with a side that 100 divides."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = bytes(100 * (1 + channels * side))
    checksum = struct.pack(">HH", len(rows) * (side // 100) % 65521, 1)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2 if channels == 3 else 0, 0, 0, 0))
    body = chunk(b"IDAT", b"\x78\x9c" + deflated((rows, side // 100)) + checksum)
    return b"\x89PNG\r\n\x1a\n" + header + body + chunk(b"IEND", b"")


def tiff(**changes):
    tags = {256: 16, 257: 16, 258: 8, 259: 8, 262: 1, 322: 16, 323: 16, 324: 8, 325: 20}
    tags |= {int(name[1:]): value for name, value in changes.items()}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items()))
    return (
        b"II*\0"
        + struct.pack("<I", 28)
        + zlib.compress(bytes(256)).ljust(20)
        + struct.pack("<H", len(tags))
        + entries
        + bytes(4)
    )


def field(tag, kind, length):
    return struct.pack("<HH2sHI", tag >> 16, tag & 0xFFFF, kind, 0, length)


def dicom(path, syntax=uid.ExplicitVRLittleEndian, **tags):
    return write_dicom(path, np.zeros((16, 16), np.uint8), syntax, PatientID="p", **tags).read_bytes()


def deflated_dicom(path, before=(), pixels=()):
    """With runs of bytes before the pixels, or in their place."""
    content = dicom(path, uid.DeflatedExplicitVRLittleEndian)
    start = 144 + int.from_bytes(content[140:144], "little")
    header = zlib.decompress(content[start:], -zlib.MAX_WBITS).partition(PIXEL_DATA)[0]
    pixels = pixels or [(field(0x7FE00010, b"OB", 256) + bytes(256), 1)]
    return content[:start] + deflated((header, 1), *before, *pixels)


def with_frame(content, frame):
    items = b"".join(b"\xfe\xff\x00\xe0" + struct.pack("<I", len(part)) + part for part in (b"", frame))
    return (
        content.partition(PIXEL_DATA)[0] + field(0x7FE00010, b"OB", 2**32 - 1) + items + b"\xfe\xff\xdd\xe0" + bytes(4)
    )


def zipped(parts, method=zipfile.ZIP_DEFLATED):
    """Each part is its runs of bytes."""
    with zipfile.ZipFile(content := io.BytesIO(), "w", method, compresslevel=1) as archive:
        for name, runs in parts.items():
            with archive.open(name, "w") as part:
                for piece, times in runs:
                    for _ in range(times):
                        part.write(piece)
    return content.getvalue()


def array(shape, megabytes=0):
    npy.write_array_header_1_0(header := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape})
    return [(header.getvalue() + bytes(16), 1), (bytes(2**20), megabytes)]


def xlsx(rows=(), strings=(), styles=()):
    """A label file with these runs of XML after its header, among its shared strings and among its styles."""
    book = openpyxl.Workbook()
    book.active.append(["file", "label"])
    book.save(content := io.BytesIO())
    with zipfile.ZipFile(content) as sound:
        parts = {name: [(sound.read(name), 1)] for name in sound.namelist()}
    if "xl/sharedStrings.xml" not in parts:
        kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
        listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'.encode()
        parts["[Content_Types].xml"] = [(parts["[Content_Types].xml"][0][0].replace(b"</Types>", listed), 1)]
        parts["xl/sharedStrings.xml"] = [(f"<sst {_MAIN}><si><t>a</t></si><si><t>b</t></si></sst>".encode(), 1)]
    for name, end, runs in (
        ("worksheets/sheet1", b"</sheetData>", rows),
        ("sharedStrings", b"</sst>", strings),
        ("styles", b"</cellXfs>", styles),
    ):
        before, _, after = parts[f"xl/{name}.xml"][0][0].partition(end)
        parts[f"xl/{name}.xml"] = [(before, 1), *runs, (end + after, 1)]
    return zipped(parts)


def _read(path):
    if path.is_dir():
        parallel.THREADS = 8
        return [getattr(one, "pixels", None) or str(one) for one in inspect(sorted(path.iterdir()))]
    if path.suffix == ".toml":
        return read_plan(path).name
    if path.suffix in (".csv", ".xlsx", ".npz"):
        return len(list_examples(path).records)
    return all_readable(inspect([path]))[0].pixels


if __name__ == "__main__":
    cap(int(float(sys.argv[1]) * GIB), 200)
    outcomes = {}
    for given in map(Path, sys.argv[2:]):
        try:
            outcomes[given.name] = _read(given)
        except UserError as error:
            outcomes[given.name] = str(error)
    print(json.dumps(outcomes | {"peak": peak_memory()}))
