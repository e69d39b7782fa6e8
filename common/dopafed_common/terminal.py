"""Text from outside, made safe to print or to put in a spreadsheet."""

import re

from dopafed_common.schema import unsafe_characters

_FORMULA = re.compile(r"""^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[\s"]*[-+=@\uff0d\uff0b\uff1d\uff20])""")


def harmless(line: str) -> str:
    """A file's name must not steer the terminal."""
    return line.translate({ord(letter): ascii(letter)[1:-1] for letter in unsafe_characters(line)})


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula, even one that cuts its rows at semicolons or tabs."""
    return _FORMULA.sub("'", cell)
