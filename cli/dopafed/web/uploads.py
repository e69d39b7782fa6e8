"""From a request to one example's files.

The files are taken up to a limit, and those of an exam are sorted into series. Their names are only text, and nothing
is read from or written to the disk.
"""

from collections import Counter
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PureWindowsPath

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from dopafed_common.data.channel_matching import match_exam
from dopafed_common.data.decoding.pixels import is_volume_content
from dopafed_common.data.example_types import Scope
from dopafed_common.data.headers import NOT_DICOM, Header, header_in
from dopafed_common.data.instances import Files
from dopafed_common.data.labels.references import kind_by_name
from dopafed_common.data.limits import ImageError
from dopafed_common.data.records import Exam

# Room for a form's boundaries and the file's name.
_ENVELOPE, _FURTHER_ENVELOPE = 4096, 512


class BadUpload(Exception):
    """A request that is refused, with its HTTP status."""

    def __init__(self, status: int, words: str) -> None:
        super().__init__(words)
        self.status = status


async def uploaded(request: Request, limit: int, max_files: int = 1) -> list[tuple[str, bytes]]:
    """Return the name and content of each of a form's files, or else of the whole body. `limit` is for them all."""
    slides = " For a whole slide, use `dopafed predict`." * (max_files > 1)
    too_large = BadUpload(413, f"The upload is larger than the limit of {limit / 1e6:g} MB.{slides} See --max-upload.")
    room = limit + _ENVELOPE + (max_files - 1) * _FURTHER_ENVELOPE
    if int(request.headers.get("content-length", 0)) > room:
        raise too_large

    async def body() -> AsyncGenerator[bytes, None]:
        size = 0
        async for part in request.stream():
            size = size + len(part)
            if size > room:
                raise too_large
            yield part

    try:
        if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            files = await _from_form(MultiPartParser(request.headers, body(), max_files=max_files, max_fields=8), room)
        else:
            files = [("", b"".join([part async for part in body()]))]
    except (MultiPartException, ValueError, ClientDisconnect) as error:
        expected = "one image" if max_files == 1 else "the files of one exam"
        raise BadUpload(400, f"The upload cannot be read. Send {expected}. ({error})") from None
    size = sum(len(content) for _, content in files)
    if size > limit:
        raise too_large
    if not size:
        raise BadUpload(400, "There is no image. Send one as the body, or as a form's file.")
    return files


async def _from_form(parser: MultiPartParser, room: int) -> list[tuple[str, bytes]]:
    parser.spool_max_size = room
    values = [value for _, value in (await parser.parse()).multi_items()]
    return [(value.filename or "", await value.read()) for value in values if isinstance(value, UploadFile)]


@dataclass
class UploadedSeries:
    """A DICOM series, a volume in one file, or all the plain images of an upload."""

    description: str
    is_wanted: bool
    """Whether the model's study would have used it."""
    paths: list[Path] = field(default_factory=list)


@dataclass
class Upload:
    """The files of one request, by their names."""

    contents: dict[Path, bytes]
    series: list[UploadedSeries] = field(default_factory=list)
    """It is empty for a model of single images. Users count the series from 1."""
    left_out: Counter[str] = field(default_factory=Counter)
    """By their kind, how many files are no images to answer for."""
    matched: Callable[[Exam], Exam] = lambda exam: exam
    """It matches some of the files to the model's channels."""

    @classmethod
    def of_image(cls, name: str, content: bytes) -> "Upload":
        """Return the upload of a single image."""
        return cls({Path(name or "The upload"): content})

    @classmethod
    def of_exam(
        cls, uploads: list[tuple[str, bytes]], scope: Scope, aliases: Mapping[str, str] | None = None
    ) -> "Upload":
        """Sort named files into series. Raise ImageError unless they are of one exam. `aliases` are of channels."""
        headers: dict[Path, Header] = {}
        channels = scope.per.cut.channels if scope.per else ()
        upload = cls(
            {}, matched=partial(match_exam, header=headers.__getitem__, channels=channels, aliases=aliases or {})
        )
        by_key, studies = dict[str, UploadedSeries](), set()
        for number, (name, content) in enumerate(sorted(uploads), 1):
            path, header = Path(PureWindowsPath(name).name or "upload"), header_in(content)
            kind = kind_by_name(path, "") or header.no_example
            if kind:
                upload.left_out[kind] += 1
                continue
            if path in upload.contents:
                path = Path(f"{path} ({number})")
            upload.contents[path], headers[path] = content, header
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
        exam = self.matched(Exam("upload", tuple(sorted(path for one in used for path in one.paths))))
        if len(used) > 1 and not (takes_several or exam.declared):
            raise ImageError(f"The upload has {len(used)} series, and the model segments one at a time. Choose one.")
        left_out = self.left_out + Counter({"other series": len(self.contents) - len(exam.files)})
        return Files(exam, self.contents.__getitem__), dict(left_out)


def _series_of(path: Path, header: Header, content: bytes) -> tuple[str, str]:
    """Return what the files of one series have in common, and its description."""
    if header is not NOT_DICOM:
        return header.series, f"{header.modality} {header.description}".strip() or "DICOM"
    if is_volume_content(content):
        return f"file {path}", path.name
    return "images", "Images that are not DICOM"
