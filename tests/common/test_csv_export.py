"""CSV for spreadsheets."""

import codecs
import csv
import io

import pytest

from dopafed_common.data.labels.sheets import read_rows
from dopafed_common.data.text import csv_for_excel


@pytest.mark.parametrize(
    ("cell", "written"),
    [
        *((cell, f'="{cell}"') for cell in ("00099", "202401150001", "12E3", "1-2", "3/4", "10:30", "MAR1", "true")),
        *((cell, cell) for cell in ("ödem ε", "P-007", "99", "-0.5", "85.0%", "1,234", "40 to under 60", 'a,"b"')),
        *((cell, f"'{cell}") for cell in ("=1+1", '="1"&A1', "-1+A1", "@x", "+49 30")),
        (-1e-9, "-1e-09"),
        (None, ""),
    ],
)
def test_a_cell_is_protected_only_if_a_spreadsheet_would_change_or_run_it(cell, written):
    content = csv_for_excel([["a", cell]])
    assert content.startswith(codecs.BOM_UTF8)
    assert list(csv.reader(io.StringIO(content.decode("utf-8-sig")))) == [["a", written]]


def test_the_ids_of_a_written_file_are_read_back_unchanged(tmp_path):
    rows = [["patient", "note"], ["00099", "می‌شود"], ["1-2", "x"]]
    (tmp_path / "ids.csv").write_bytes(csv_for_excel(rows))
    assert [cells for _, cells in read_rows(tmp_path / "ids.csv", len, None)] == rows
