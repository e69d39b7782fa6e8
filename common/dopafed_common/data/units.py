"""A hospital's own units, and the factor that turns one into a study's.

Only units of time are converted by their names. For any other, the operator gives the factor, since a concentration's
depends on the substance.
"""

import math
import re
import unicodedata
from typing import NamedTuple

DAYS = {"days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
"""The length of each unit of time."""
_SPELLINGS = {
    "days": ("d", "day"),
    "weeks": ("w", "wk", "wks", "week"),
    "months": ("mo", "mos", "month"),
    "years": ("a", "y", "yr", "yrs", "year"),
}
_WITH_FACTOR = re.compile(r"([0-9]*[.,]?[0-9]+(?:e[-+]?[0-9]{1,2})?)\s+(.+)", re.IGNORECASE)


def unit_key(unit: str) -> str:
    """Return what all spellings of one unit have in common. For a unit of time, that is its key in `DAYS`."""
    key = "".join(unicodedata.normalize("NFKC", unit).casefold().split()).replace("μ", "u")
    return next((name for name, spellings in _SPELLINGS.items() if key in spellings), key)


class OwnUnit(NamedTuple):
    """The unit of a hospital's numbers, as a multiple of a named one."""

    factor: float
    name: str

    @classmethod
    def parse(cls, text: str) -> "OwnUnit":
        """Read `years`, or `88.4 µmol/L` for a unit that is 88.4 µmol/L. Raise ValueError if the factor is unfit."""
        match = _WITH_FACTOR.fullmatch(text)
        if not match:
            return cls(1.0, text)
        factor = float(match[1].replace(",", "."))
        if not 0 < factor < math.inf or re.fullmatch("[1-9][0-9]{0,2},[0-9]{3}", match[1]):
            raise ValueError(f"write the factor in {text!r} as a number above 0, with a decimal point")
        return cls(factor, match[2])

    def factor_to(self, unit: str | None) -> float | None:
        """Return what a number in this unit is multiplied by to give it in `unit`, or None if that is not known."""
        own, other = unit_key(self.name), unit_key(unit or self.name)
        if own == other:
            return self.factor
        if own in DAYS and other in DAYS:
            return self.factor * DAYS[own] / DAYS[other]
        return None
