"""Labels that are numbers, as people and spreadsheets write them."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from dopafed_common.data.cells.meanings import Meanings, Unclear
from dopafed_common.data.reading import Reading

_MARKS = {"point": ".", "comma": ","}
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,3})?", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([., '\u2019])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]+)?")
EITHER = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_WAY_OUT = "say which mark is the decimal one, with --decimal comma or --decimal point"


class Numbers(Meanings):
    """Each cell is read by itself, so no patient's row changes what another's means."""

    def __init__(self, reading: Reading, bounds: Sequence[float] | None, unit: str | None, is_workbook: bool) -> None:
        super().__init__(reading.aliases, None, multi_label=False)
        self._decimal, self._bounds, self._unit = _MARKS.get(reading.decimal or ""), bounds, unit or ""
        self._is_workbook = is_workbook
        """A workbook's numbers come with a decimal point, however it shows them."""
        self._seen: set[str] = set()

    def are_marks(self, cells: Iterable[str]) -> bool:
        return False

    def class_of(self, cell: str) -> str | None:
        if (text := super().class_of(cell)) is None:
            return None
        if not math.isfinite(value := self._value(text)):
            raise Unclear(f"has the label {text!r}, which is not a number; write a number alone, or give it an alias")
        if self._bounds and not self._bounds[0] <= value <= self._bounds[1]:
            raise Unclear(
                f"has {text}, which is outside the study's range of {self._bounds[0]:g} to {self._bounds[1]:g}"
            )
        return repr(value)

    def doubts(self) -> Iterator[str]:
        """Whether the points of the labels that have been read may group thousands."""
        pointed = sorted(text for text in self._seen if "." in text and "," not in text)
        either = [text for text in pointed if EITHER.fullmatch(text)]
        has_commas = any(re.search(r",[0-9]+$|\..*\.", text) for text in self._seen)
        has_hundreds = any(re.fullmatch("[0-9]{3}", text) for text in self._seen)
        if either and not self._decimal and (has_commas or (has_hundreds and either == pointed)):
            yield f"the label {either[0]} is read with a decimal point, but others suggest thousands; {_WAY_OUT}"
        if either and self._decimal == "," and (others := [one for one in pointed if not _GROUPED.fullmatch(one)]):
            yield f"the label {either[0]} is read as thousands, but {others[0]} has a decimal point; write all alike"

    def _value(self, written: str) -> float:
        text = " ".join(written.removesuffix(self._unit).split()).replace("−", "-")
        if self._is_workbook and _NUMBER.fullmatch(text):
            return float(text)
        self._seen.add(text)
        if EITHER.fullmatch(text):
            if "," in text and not self._decimal:
                raise Unclear(f"has {written}, whose comma may group thousands; {_WAY_OUT}")
            text = text if (self._decimal or ".") in text else re.sub("[.,]", "", text)
        elif grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        return float(text) if _NUMBER.fullmatch(text := text.replace(",", ".")) else math.nan
