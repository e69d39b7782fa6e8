"""Rows of a label file that cannot simply be skipped, because they change how another patient's rows are read."""

import unicodedata

from dopafed_common.data.archive import is_archive
from dopafed_common.data.labels import columns
from dopafed_common.data.labels.entry import Entries
from dopafed_common.data.labels.finder import FileFinder
from dopafed_common.data.labels.sheets import read_rows
from dopafed_common.data.reading import Reading


def tangled_rows(found: Entries, reading: Reading) -> list[str]:
    """Each in words. Labels play no part, so the answer is the same for every study."""
    source = found.source
    if source.is_dir() or is_archive(source):
        return []
    rows = read_rows(source, lambda header: columns.fitness(header, reading), reading.sheet)
    header = [name.strip() for name in next(rows)[1]]
    tangles = []
    if found.has_splits and not reading.split_column:
        name = header[columns.candidates(header, "split", reading)[0]]
        if columns.bare(name) in columns.LOOSE_SPLITS and any(entry.split is None for entry in found.entries):
            tangles.append(
                f"only some cells of a column such as {name!r} name a split, so single rows decide whether there are "
                "splits; give every row a split, or call the column 'split' or something that is no word for one"
            )
    file_place = columns.candidates(header, "file", reading)[0]
    patient_place = header.index(found.patient_column) if found.patient_column else None
    entries, finder = {entry.path: entry for entry in found.entries}, FileFinder(source.parent)
    lines = {entry.line for entry in found.entries}
    for line, row in rows:
        cells = [cell.strip() for cell in row] + [""] * len(header)
        if line in lines or not (name := cells[file_place]):
            continue
        matches = finder.matches(name)
        if len(matches) > 1:
            tangles.append(f"line {line}: {name!r} could mean several files; give its path")
        elif matches and (first := entries.get(matches[0])):
            if patient_place is None:  # The ids come from the files, so nothing says whom the two rows meant.
                tangles.append(f"lines {first.line} and {line} are both about {name!r}; keep one, or give their paths")
            elif len({unicodedata.normalize("NFC", id_ or "") for id_ in (first.patient, cells[patient_place])}) > 1:
                tangles.append(f"lines {first.line} and {line} give {name!r} to different patients; keep one")
    return tangles
