"""Uploads as one example's files. Their names are only text, and nothing is read from or written to the disk."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from dopafed_common.data.decoding.pixels import is_volume_content
from dopafed_common.data.example_types import Scope
from dopafed_common.data.headers import NOT_DICOM, Header, header_in
from dopafed_common.data.instances import Files
from dopafed_common.data.labels.references import kind_by_name
from dopafed_common.data.limits import ImageError
from dopafed_common.data.records import Exam


@dataclass
class UploadedSeries:
    """A DICOM series, a volume in one file, or all the plain images of an upload."""

    description: str
    is_wanted: bool
    """Whether the model's study would have used it."""
    paths: list[Path] = field(default_factory=list)


@dataclass
class Upload:
    contents: dict[Path, bytes]
    series: list[UploadedSeries] = field(default_factory=list)
    """It is empty for a model of single images. Users count the series from 1."""
    left_out: Counter[str] = field(default_factory=Counter)
    """By their kind, how many files are no images to answer for."""

    @classmethod
    def of_image(cls, name: str, content: bytes) -> "Upload":
        return cls({Path(name or "The upload"): content})

    @classmethod
    def of_exam(cls, uploads: list[tuple[str, bytes]], scope: Scope) -> "Upload":
        upload, by_key, studies = cls({}), dict[str, UploadedSeries](), set()
        for number, (name, content) in enumerate(sorted(uploads), 1):
            path, header = Path(PureWindowsPath(name).name or "upload"), header_in(content)
            kind = kind_by_name(path, "") or header.no_example
            if kind:
                upload.left_out[kind] += 1
                continue
            if path in upload.contents:
                path = Path(f"{path} ({number})")
            upload.contents[path] = content
            is_wanted = scope.series is None or scope.series.includes(header, {})
            key, description = _series_of(path, header, content)
            by_key.setdefault(key, UploadedSeries(description, is_wanted)).paths.append(path)
            if header.study:
                studies.add(header.study)
        if not by_key:
            raise ImageError(f"The upload has nothing that the model takes, only {' and '.join(upload.left_out)}.")
        if len(studies) > 1:
            raise ImageError(f"The upload has files of {len(studies)} DICOM studies. Send one exam at a time.")
        upload.series = [by_key[key] for key in sorted(by_key, key=lambda key: (by_key[key].description, key))]
        return upload

    def files(self, chosen: int | None, takes_several: bool) -> tuple[Files, dict[str, int]]:
        """Return the chosen series, or else all that the study would use, and how many files of each kind are not."""
        if not self.series:
            if chosen is not None:
                raise ImageError("This model takes single images, so there is no series to choose.")
            (path,) = self.contents
            return Files(path, self.contents.__getitem__), {}
        if chosen is None:
            used = [one for one in self.series if one.is_wanted]
        elif 1 <= chosen <= len(self.series):
            used = [self.series[chosen - 1]]
        else:
            raise ImageError(f"There is no series {chosen}. Choose one from 1 to {len(self.series)}.")
        if not used:
            raise ImageError("The upload has only other series than the study used. Choose one if it is the same kind.")
        if len(used) > 1 and not takes_several:
            raise ImageError(f"The upload has {len(used)} series, and the model segments one at a time. Choose one.")
        paths = tuple(sorted(path for one in used for path in one.paths))
        left_out = self.left_out + Counter({"other series": len(self.contents) - len(paths)})
        return Files(Exam("upload", paths), self.contents.__getitem__), dict(left_out)


def _series_of(path: Path, header: Header, content: bytes) -> tuple[str, str]:
    """Return what the files of one series have in common, and its description."""
    if header is not NOT_DICOM:
        return header.series, f"{header.modality} {header.description}".strip() or "DICOM"
    if is_volume_content(content):
        return f"file {path}", path.name
    return "images", "Images that are not DICOM"
