"""Opening an xlsx file with openpyxl, within limits.

openpyxl parses most parts of a workbook whole. It streams the sheets and their shared strings, but even there it keeps
all that it has parsed, except for the inside of each finished row or string. So the parts are measured on their way in.
"""

import io
import zipfile
from typing import IO, Any, BinaryIO
from xml.parsers import expat

from openpyxl import Workbook
from openpyxl.reader.excel import ExcelReader
from openpyxl.xml.constants import SHEET_MAIN_NS

from dopafed_common.data.limits import MAX_CELLS, MAX_TABLE_BYTES, NotReadable, in_units, open_member

_MAX_WHOLE_BYTES, _MAX_WHOLE_TAGS = 2**25, 2**19
_MAX_KEPT = 2**30
# About what openpyxl takes for an emptied row or string, for any other element, and for an attribute.
_ITEM_BYTES, _ELEMENT_BYTES, _ATTRIBUTE_BYTES = 200, 1000, 100
_PART = 2**20
_FIX = "Save only the labels, as a new workbook or as CSV."


def open_workbook(file: BinaryIO) -> Workbook:
    """Return an xlsx file's workbook for reading, with the values of its formulas."""
    reader = _Reader(file, read_only=True, data_only=True, keep_links=False)
    reader.archive = _Archive(file)
    reader.read()
    return reader.wb


class _Reader(ExcelReader):
    def read_strings(self) -> None:
        self.archive.item = "si"
        super().read_strings()
        self.archive.item = "row"


class _Archive(zipfile.ZipFile):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.item = "row"
        """The element that openpyxl empties in the part that it streams next."""
        self._streamed = self._whole_bytes = self._whole_tags = 0
        self._counted: set[str] = set()

    def read(self, name: Any, pwd: bytes | None = None) -> bytes:
        size = self.getinfo(name).file_size
        self._whole_bytes += size
        if self._whole_bytes <= _MAX_WHOLE_BYTES:
            content = open_member(self, name).read(size)
            self._whole_tags += content.count(b"<")
            if self._whole_tags <= _MAX_WHOLE_TAGS:
                return content
        raise NotReadable(f"has more styles, names or charts than the limit allows. {_FIX}")

    def open(self, name: Any, *_: Any, **__: Any) -> Any:
        if self.getinfo(name).file_size > MAX_TABLE_BYTES:
            raise NotReadable(f"has a part that unpacks to more than the limit of {in_units(MAX_TABLE_BYTES)}. {_FIX}")
        if name not in self._counted:  # Counting takes a moment, where parsing so many would take minutes.
            self._counted.add(name)
            with open_member(self, name) as part:
                tags = 0
                for content in iter(lambda: part.read(_PART), b""):
                    self.count_streamed(len(content))
                    tags += content.count(b"<") - content.count(b"</")
            if tags > MAX_CELLS // 2:
                raise NotReadable(f"has a part with more than the limit of {MAX_CELLS // 2:,} XML elements. {_FIX}")
        return _Measured(open_member(self, name), self)

    def count_streamed(self, size: int) -> None:
        self._streamed += size
        if self._streamed > 8 * MAX_TABLE_BYTES:
            raise NotReadable(
                f"has sheets that unpack to more than the limit of {in_units(8 * MAX_TABLE_BYTES)}. {_FIX}"
            )


class _Measured(io.RawIOBase):
    """A part that is parsed once here, keeping nothing, just before openpyxl gets it."""

    def __init__(self, part: IO[bytes], archive: _Archive) -> None:
        self._part, self._archive, self._item = part, archive, f"{SHEET_MAIN_NS} {archive.item}"
        self._kept = self._in_item = self._open_items = self._since_element = 0
        self._parser = expat.ParserCreate(namespace_separator=" ")
        self._parser.StartElementHandler, self._parser.EndElementHandler = self._start, self._end
        self._parser.StartDoctypeDeclHandler = self._refuse_entities

    def read(self, size: int = -1, /) -> bytes:
        content = self._part.read(size if 0 <= size < _PART else _PART)
        self._archive.count_streamed(len(content))
        self._since_element += len(content)
        self._parser.Parse(content)
        if self._since_element > _PART:
            raise NotReadable(f"has a cell or a tag of more than the limit of {in_units(_PART)}. {_FIX}")
        if self._kept + self._in_item > _MAX_KEPT:
            raise NotReadable(f"would take more than the limit of {in_units(_MAX_KEPT)} of memory to read. {_FIX}")
        return content

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._since_element = 0
        if name == self._item:
            self._open_items += 1
            self._kept += _ITEM_BYTES + _ATTRIBUTE_BYTES * len(attributes)
        elif self._open_items:
            self._in_item += _ELEMENT_BYTES + _ATTRIBUTE_BYTES * len(attributes)
        else:
            self._kept += _ELEMENT_BYTES + _ATTRIBUTE_BYTES * len(attributes)

    def _end(self, name: str) -> None:
        if name == self._item:
            self._open_items -= 1
            if not self._open_items:
                self._in_item = 0

    def _refuse_entities(self, *_: object) -> None:
        raise NotReadable("has an XML document type, which no spreadsheet writes. Save it again, as xlsx or CSV.")
