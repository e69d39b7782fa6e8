"""What a spreadsheet leaves in place of a cell's text: an error value, a rounded number or a date."""

import re

# In every language most error values end in ! or ?. The others are listed, since #NOF is a fracture and #12 an id.
_ERROR = re.compile(
    r"#[^\s0-9]+(/0)?[!?]|#\w/\w|#(nv|yok|brak|hiányzik|nedostupný|není_k_dispozici|getting_data)|#{3,}|err:[0-9]{3}",
    re.IGNORECASE,
)
# 1E5 and 3E-12 are not among them, since no program writes a number so, and an id can look like that.
_ROUNDED = re.compile(r"[0-9][Ee]\+[0-9]{1,3}|[0-9][.,][0-9]+[Ee][-+]?[0-9]{1,3}")
_MONTH = "(Jan|Feb|Mar|Mrz|Apr|May|Mai|Jun|Jul|Aug|Sep|Oct|Okt|Nov|Dec|Dez)"
# A workbook's date, and the forms in which 1-3 or 3-45 comes back from a CSV file.
_DATE = re.compile(rf"[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}} 00:00:00|[0-9]{{1,2}}(-|\. ){_MONTH}|{_MONTH}[- ][0-9]{{2}}")


def is_error_value(cell: str) -> bool:
    """Return whether a cell holds what a failed formula gives, such as #DIV/0!."""
    return bool(_ERROR.fullmatch(cell))


def is_mangled(cell: str) -> bool:
    """Return whether a cell that should hold an id has lost it. Such cells join and part what they should not."""
    return is_error_value(cell) or bool(_ROUNDED.fullmatch(cell) or _DATE.fullmatch(cell))


def how_mangled(cell: str) -> str:
    """Name a mangled id with its cause and the fix, in words that follow "the patient" or "the exam"."""
    if is_error_value(cell):
        return f"{cell!r}, which is a spreadsheet's error value and no id; correct the formula, or write the id"
    return f"{cell!r}, which a spreadsheet made of an id; export the ids again, as text"
