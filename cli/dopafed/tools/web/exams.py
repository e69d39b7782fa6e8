"""Uploads as one example's files. Their names are only text, and nothing is read from or written to the disk."""

from collections import Counter
from pathlib import Path, PureWindowsPath

from dopafed_common.data.headers import header_in
from dopafed_common.data.labels.strays import kind_by_name
from dopafed_common.data.limits import ImageError
from dopafed_common.data.per import Scope
from dopafed_common.data.pieces import Files
from dopafed_common.data.sources import Exam


def one_file(name: str, content: bytes) -> Files:
    return Files(Path(name or "The upload"), lambda _: content)


def exam_of(uploads: list[tuple[str, bytes]], scope: Scope) -> tuple[Files, dict[str, int]]:
    """Also, by their kind, how many files a study would have left out."""
    contents, left_out, studies = dict[Path, bytes](), Counter[str](), set()
    for number, (name, content) in enumerate(sorted(uploads), 1):
        path, header = Path(PureWindowsPath(name).name or "upload"), header_in(content)
        is_wanted = scope.series is None or scope.series.includes(header, {})
        if kind := kind_by_name(path, "") or header.no_example or "other series" * (not is_wanted):
            left_out[kind] += 1
            continue
        contents[path if path not in contents else Path(f"{path} ({number})")] = content
        studies |= {header.study} - {""}
    if not contents:
        raise ImageError(f"The upload has nothing that the model takes, only {' and '.join(left_out)}.")
    if len(studies) > 1:
        raise ImageError(f"The upload has files of {len(studies)} DICOM studies. Send one exam at a time.")
    return Files(Exam("upload", tuple(contents)), contents.__getitem__), dict(left_out)
