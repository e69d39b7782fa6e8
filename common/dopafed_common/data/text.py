"""Text files as editors and spreadsheets save them."""

import codecs
import functools
import re
import unicodedata
from pathlib import Path

from dopafed_common.data.limits import MAX_TEXT_BYTES, in_units
from dopafed_common.errors import UserError
from dopafed_common.schema import INVISIBLE_MARKS

_ENCODINGS = {"utf-8-sig": "UTF-8", "utf-16": "UTF-16", "cp1252": "Windows-1252"}
_WITHOUT_MARKS = str.maketrans("", "", INVISIBLE_MARKS)


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """UTF-8, UTF-16 with its mark, or else Windows-1252, with every kind of line end as a newline."""
    return read_text_and_encoding(path, most_bytes)[0]


def read_text_and_encoding(path: Path, most_bytes: int) -> tuple[str, str]:
    """Return the text as `read_text` does, and the usual name of its encoding."""
    with path.open("rb") as file:
        content = b"" if (is_large := path.stat().st_size > most_bytes) else file.read(most_bytes + 1)
    if is_large or len(content) > most_bytes:  # A pipe or a device has no size.
        raise UserError(
            f"{path} is larger than the limit of {in_units(most_bytes)} for such a file. Is it the right one?"
        )
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if wide else ("utf-8-sig", "cp1252"):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError as error:
            if encoding == "utf-8-sig" and any(map(_is_utf_8, content.splitlines())):
                # Otherwise one patient's row would decide how all the others are read.
                line = error.object.count(b"\n", 0, error.start) + 1
                raise UserError(f"{path} is UTF-8 in part, but line {line} is not. Save all of it as UTF-8.") from None
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n"), _ENCODINGS[encoding]
    raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def _is_utf_8(line: bytes) -> bool:
    return not line.isascii() and line.decode(errors="ignore").encode() == line


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def without_marks(text: str) -> str:
    """Return text without its joiners and direction marks, which people type in one place and not in the next."""
    return text.translate(_WITHOUT_MARKS)


@functools.lru_cache(maxsize=4096)
def class_key(name: str) -> str:
    """What two spellings of one class have in common. Programs that met an empty cell write 1 as 1.0."""
    key = " ".join(composed(without_marks(name)).casefold().split())
    return key.removesuffix(".0") if re.fullmatch(r"-?[0-9]+\.0", key) else key
