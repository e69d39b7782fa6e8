"""Text as editors and spreadsheets write and read it.

Every text file of a user's comes in through `read_text`, as UTF-8, UTF-16 with its byte order mark, or Windows-1252.
`class_key` says when two names are the same. `is_mangled` knows what a spreadsheet leaves in place of an id. Tables
for people go out through `csv_for_excel`.
"""

import codecs
import csv
import functools
import io
import logging
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from dopafed_common.data.limits import MAX_TEXT_BYTES, in_units
from dopafed_common.display import as_text
from dopafed_common.errors import UserError
from dopafed_common.schema import INVISIBLE_MARKS

# The library would also warn of a file that `read_text` refuses in its own words.
logging.getLogger("bs4.dammit").disabled = True

_ENCODINGS = {"utf-8": "UTF-8", "utf-16le": "UTF-16", "utf-16be": "UTF-16", "windows-1252": "Windows-1252"}
_WITHOUT_MARKS = str.maketrans("", "", INVISIBLE_MARKS)

Cell = str | int | float | None

# Excel shows a whole number of 12 digits as 1.23E+11.
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,10}|[1-9][0-9]{0,2}(,[0-9]{3}){1,3})(\.[0-9]+)?%?")
_ANY_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What Excel takes for a number, a date, a time or a truth value. None of it has a quote, so it cannot leave ="...".
_CONVERTED = re.compile(
    rf"[0-9][-0-9.,/: ]*(e[-+]?[0-9]+|[ap]m?)?|\.[0-9]+|\([0-9]+\)|true|false"
    rf"|[0-9]{{1,4}}[-/ ]?{_ANY_MONTH}[-/ 0-9]*|{_ANY_MONTH}[-/ ]?[0-9][-/, 0-9]*",
    re.IGNORECASE,
)

# In every language most error values end in ! or ?. The others are listed, since #NOF is a fracture and #12 an id.
ERROR_VALUE = re.compile(
    r"#[^\s0-9]+(/0)?[!?]|#\w/\w|#(nv|yok|brak|hiányzik|nedostupný|není_k_dispozici|getting_data)|#{3,}|err:[0-9]{3}",
    re.IGNORECASE,
)
# 1E5 and 3E-12 are not among them, since no program writes a number so, and an id can look like that.
_ROUNDED = re.compile(r"[0-9][Ee]\+[0-9]{1,3}|[0-9][.,][0-9]+[Ee][-+]?[0-9]{1,3}")
_MONTH = "(Jan|Feb|Mar|Mrz|Apr|May|Mai|Jun|Jul|Aug|Sep|Oct|Okt|Nov|Dec|Dez)"
# A workbook's date, and the forms in which 1-3 or 3-45 comes back from a CSV file.
_DATE = re.compile(rf"[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}} 00:00:00|[0-9]{{1,2}}(-|\. ){_MONTH}|{_MONTH}[- ][0-9]{{2}}")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the text of a user's file, with every kind of line end as a newline."""
    return read_text_and_encoding(path, max_bytes)[0]


def read_text_and_encoding(path: Path, max_bytes: int) -> tuple[str, str]:
    """Return the text as `read_text` does, and the usual name of its encoding."""
    from bs4 import UnicodeDammit  # It is slow to import.

    content = _read_within(path, max_bytes)
    # This takes the byte order mark's encoding, or the first of these that fits. A detector that goes by letter
    # frequencies would read a short table in Windows-1252 as Big5.
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text, encoding = decoded.unicode_markup or "", _ENCODINGS.get(decoded.original_encoding or "")
    is_damaged = "\0" in text or (text and decoded.contains_replacement_characters)
    if not encoding or is_damaged:
        raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    if encoding == "Windows-1252":
        _refuse_partial_unicode(path, content)
    return text.replace("\r\n", "\n").replace("\r", "\n"), encoding


def _read_within(path: Path, max_bytes: int) -> bytes:
    if path.stat().st_size <= max_bytes:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)  # A pipe or a device has no size.
        if len(content) <= max_bytes:
            return content
    raise UserError(f"{path} is larger than the limit of {in_units(max_bytes)} for such a file. Is it the right one?")


def _refuse_partial_unicode(path: Path, content: bytes) -> None:
    """Refuse a file that is Unicode in part. Otherwise one patient's row would decide how all the others are read."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f"{path} starts as UTF-16, but is empty or damaged. Save it as UTF-8.")
    lines = content.splitlines()
    is_utf_8 = [line.decode(errors="ignore").encode() == line for line in lines]
    has_utf_8 = any(is_valid and not line.isascii() for is_valid, line in zip(is_utf_8, lines, strict=True))
    if has_utf_8 or content.startswith(codecs.BOM_UTF8):
        number = is_utf_8.index(False) + 1
        raise UserError(f"{path} is UTF-8 in part, but line {number} is not. Save all of it as UTF-8.")


def composed(text: str) -> str:
    """Return text in Unicode's composed form, in which a letter and its accent are one character."""
    return unicodedata.normalize("NFC", text)


def without_marks(text: str) -> str:
    """Return text without its joiners and direction marks, which people type in one place and not in the next."""
    return text.translate(_WITHOUT_MARKS)


@functools.lru_cache(maxsize=4096)
def class_key(name: str) -> str:
    """Return what all spellings of one class have in common. Programs that met an empty cell write 1 as 1.0."""
    key = " ".join(composed(without_marks(name)).casefold().split())
    return key.removesuffix(".0") if re.fullmatch(r"-?[0-9]+\.0", key) else key


def is_mangled(cell: str) -> bool:
    """Return whether a cell that should hold an id has lost it. Such cells join and part what they should not."""
    return bool(ERROR_VALUE.fullmatch(cell) or _ROUNDED.fullmatch(cell) or _DATE.fullmatch(cell))


def how_mangled(cell: str) -> str:
    """Name a mangled id with its cause and the fix, in words that follow "the patient" or "the exam"."""
    if ERROR_VALUE.fullmatch(cell):
        return f"{cell!r}, which is a spreadsheet's error value and no id; correct the formula, or write the id"
    return f"{cell!r}, which a spreadsheet made of an id; export the ids again, as text"


def csv_for_excel(rows: Iterable[Iterable[Cell]]) -> bytes:
    """Return the content of a CSV file that people open in a spreadsheet.

    The byte order mark tells Excel that the file is UTF-8. Text that it would change, such as 00099 or 1-2, is written
    as ="00099", and text that it would run as a formula gets an apostrophe. Plain numbers stay numbers.
    """
    text = io.StringIO()
    csv.writer(text).writerows(map(_protected, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")


def _protected(cell: Cell) -> Cell:
    if not isinstance(cell, str) or _PLAIN_NUMBER.fullmatch(cell):
        return cell
    if _CONVERTED.fullmatch(cell):
        return f'="{cell}"'
    return as_text(cell)
