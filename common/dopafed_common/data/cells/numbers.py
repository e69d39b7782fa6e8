"""Labels that are numbers, as people and spreadsheets write them."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence, Set

from dopafed_common.data.cells.meanings import Meanings, Unclear
from dopafed_common.data.reading import Reading
from dopafed_common.data.text import without_marks

_MARKS = {"point": ".", "comma": ","}
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,3})?", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([., '\u2019])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]+)?")
EITHER = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_WAY_OUT = "say which mark is the decimal one, with --decimal comma or --decimal point"


class Numbers(Meanings):
    """Each cell is read by itself, so no patient's row changes what another's means."""

    are_names = False

    def __init__(self, reading: Reading, bounds: Sequence[float] | None, unit: str | None, is_workbook: bool) -> None:
        super().__init__(reading.aliases, None, multi_label=False)
        self._reading, self._bounds, self._unit = reading, bounds, unit or ""
        self._is_workbook = is_workbook
        self._seen: set[str] = set()

    def are_marks(self, cells: Iterable[str]) -> bool:
        return False

    def class_of(self, cell: str) -> str | None:
        text = super().class_of(cell)
        if text is None:
            return None
        if not math.isfinite(value := self._value(text)):
            raise Unclear(f"has the label {text!r}, which is not a number; write a number alone, or give it an alias")
        if self._bounds and not self._bounds[0] <= value <= self._bounds[1]:
            raise Unclear(
                f"has {text}, which is outside the study's range of {self._bounds[0]:g} to {self._bounds[1]:g}"
            )
        return repr(value)

    def doubts(self) -> Iterator[str]:
        return doubts_about_marks("the label", self._seen, self._reading)

    def _value(self, written: str) -> float:
        text = " ".join(without_marks(written).removesuffix(self._unit).split()).replace("−", "-")
        if not self._is_workbook:  # There only the table's reader can tell text from numbers, so it has the doubts.
            self._seen.add(text)
        grouped = _GROUPED.fullmatch(text)
        if EITHER.fullmatch(text):
            if "," in text and not self._reading.decimal:
                raise Unclear(f"has {written}, whose comma may group thousands; {_WAY_OUT}")
            if _MARKS[self._reading.decimal or "point"] not in text:
                text = re.sub("[.,]", "", text)
        elif grouped:
            text = text.replace(grouped[1], "")
        text = text.replace(",", ".")
        return float(text) if _NUMBER.fullmatch(text) else math.nan


def doubts_about_marks(what: str, texts: Set[str], reading: Reading, has_numbers: bool = False) -> Iterator[str]:
    """Say if one column's texts suggest that a number such as 1.250 is misread.

    `has_numbers` says that the column has a workbook's own numbers too, and 1.250 was not taken for one.
    """
    either = {text for text in texts if EITHER.fullmatch(text)}
    if reading.decimal:
        name = "comma" if reading.decimal == "point" else "point"
        marked = sorted(text for text in texts if re.fullmatch(rf"[-+]?[0-9]+[{_MARKS[name]}][0-9]+", text))
        thousands, others = [one for one in marked if one in either], [one for one in marked if one not in either]
        if thousands and others:
            yield f"{what} {thousands[0]} is read as thousands, but {others[0]} has a decimal {name}; write all alike"
        return
    pointed = sorted(text for text in texts if "." in text and "," not in text)
    doubtful = [text for text in pointed if text in either]
    has_commas = any(re.search(r",[0-9]+$|\..*\.", text) for text in texts)
    has_hundreds = any(re.fullmatch("[0-9]{3}", text) for text in texts)
    if doubtful and has_numbers:
        yield f"{what} {doubtful[0]} is text among numbers, so its point may group thousands; {_WAY_OUT}"
    elif doubtful and (has_commas or (has_hundreds and doubtful == pointed)):
        yield f"{what} {doubtful[0]} is read with a decimal point, but others suggest thousands; {_WAY_OUT}"
