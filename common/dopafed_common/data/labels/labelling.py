"""From the cells of all the rows about an image to its one label."""

from collections.abc import Callable

from dopafed_common.data.labels.entry import Cells, Entries, Entry
from dopafed_common.data.labels.meanings import Meanings, all_findings, says_no
from dopafed_common.data.records import Findings
from dopafed_common.data.text import class_key

Label = Callable[[Cells], str | Findings | None]
"""It gives None for an image that is passed over."""


def writes_out_absence(found: Entries) -> bool:
    return bool(found.finding_columns) and any(says_no(cell) for entry in found.entries for cell in entry.cells)


def labeller(found: Entries, meanings: Meanings, multi_label: bool, writes_absence: bool) -> Label:
    columns = found.finding_columns

    def label(cells: Cells) -> str | Findings | None:
        if isinstance(cells, str):
            return meanings.findings_in_cell(cells) if multi_label else meanings.class_of(cells)
        if multi_label:
            return meanings.findings_in_columns(columns, cells, writes_absence)
        return meanings.class_in_columns(columns, cells)

    return label


class Contradiction(Exception):
    """Two rows give one image different classes."""


def of_all_rows(entry: Entry, label_of: Label) -> str | Findings | None:
    first, others = label_of(entry.cells), {line: label_of(cells) for line, cells in entry.repeats}
    if others and isinstance(first, Findings):
        return all_findings([first, *(other for other in others.values() if isinstance(other, Findings))])
    for line, other in others.items():
        if class_key(str(other or "")) != class_key(str(first or "")):
            raise Contradiction(
                f"lines {entry.line} and {line}: both are about {entry.path.name!r}, as {first or 'ignored'!r} and as "
                f"{other or 'ignored'!r}; keep one, or if each row gives a finding, say so with --multi-label"
            )
    return first


def unrecorded(found: Entries, meanings: Meanings) -> list[str]:
    return [
        f"there is no column for the finding {name!r}; name it with --alias COLUMN=FINDING, or if it is not recorded "
        f"here, say so with --alias '{name}=ignore'"
        for name in (meanings.unrecorded(found.finding_columns) if found.finding_columns else ())
        if not meanings.is_ignored(name)
    ]
