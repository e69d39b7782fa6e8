"""The cells of the columns that a dataset offers to studies."""

from collections.abc import Callable, Sequence

from dopafed_common.data.cells.meanings import is_missing
from dopafed_common.data.cells.numbers import EITHER, Numbers
from dopafed_common.data.reading import Reading
from dopafed_common.data.records import Details
from dopafed_common.data.text import class_key
from dopafed_common.errors import UserError


def detail_reader(reading: Reading, is_workbook: bool) -> Callable[[str, str], str]:
    """What a column's cell means here. A number that can be read in two ways gets the dataset's decimal mark."""
    pairs = ((spelling.split(":", 1), meaning) for spelling, meaning in reading.column_aliases.items())
    meanings = {(class_key(column), class_key(value)): meaning for (column, value), meaning in pairs}
    unknown = sorted({column for column, _ in meanings} - set(map(class_key, reading.columns)))
    if unknown:
        raise UserError(f"A column alias is for {unknown[0]!r}, which is not among the offered columns. See --columns.")
    numbers = Numbers(Reading(decimal=reading.decimal), None, None, is_workbook)

    def detail(column: str, cell: str) -> str:
        meaning = meanings.get((class_key(column), class_key(cell)))
        if meaning:
            return meaning
        return str(numbers.class_of(cell)) if reading.decimal and EITHER.fullmatch(cell) else cell

    return detail


def agreed(rows: Sequence[Details]) -> Details:
    """For one example with several rows. A value that they differ on is left empty, and so falls under "other"."""

    def value(cells: list[str]) -> str:
        given = [cell for cell in cells if not is_missing(cell)]
        return given[0] if len(set(map(class_key, given))) == 1 else ""

    return tuple((own[0][0], value([cell for _, cell in own])) for own in zip(*rows, strict=True))
