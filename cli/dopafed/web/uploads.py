"""From a request to one example's files.

The files are taken up to a limit, and those of an exam are sorted into series. Their names are only text, and nothing
is read from or written to the disk.
"""

import json
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PureWindowsPath
from urllib.parse import parse_qsl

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
from dopafed_common.data.records import Exam, Source

# Room for a form's boundaries and the file's name.
_ENVELOPE, _FURTHER_ENVELOPE = 4096, 512


class BadUpload(Exception):
    """A request that is refused, with its HTTP status."""

    def __init__(self, status: int, words: str) -> None:
        super().__init__(words)
        self.status = status


Uploaded = tuple[list[tuple[str, bytes]], dict[str, object]]
"""The name and content of each file, and the value of each field."""


async def uploaded(request: Request, limit: int, max_files: int = 1, columns: int = 0) -> Uploaded:
    """Return a form's files and fields, or else the whole body as one file. `limit` is for all the files.

    There may be a field for each of so many `columns`. With no files at all, the body is a form or a JSON object.
    """
    slides = " For a whole slide, use `dopafed predict`." * (max_files > 1)
    too_large = BadUpload(413, f"The upload is larger than the limit of {limit / 1e6:g} MB.{slides} See --max-upload.")
    room = limit + _ENVELOPE + (max_files - 1 + 4 * columns) * _FURTHER_ENVELOPE
    if int(request.headers.get("content-length", 0)) > room:
        raise too_large

    async def body() -> AsyncGenerator[bytes, None]:
        size = 0
        async for part in request.stream():
            size = size + len(part)
            if size > room:
                raise too_large
            yield part

    kind = request.headers.get("content-type", "").lower()
    files: list[tuple[str, bytes]] = []
    fields: list[tuple[str, object]] = []
    try:
        if kind.startswith("multipart/form-data"):
            parser = MultiPartParser(request.headers, body(), max_files=max_files, max_fields=8 + columns)
            files, fields = await _from_form(parser, room)
        elif max_files:
            files = [("", b"".join([part async for part in body()]))]
        else:
            fields = _fields_in(b"".join([part async for part in body()]))
    except (MultiPartException, ValueError, RecursionError, ClientDisconnect) as error:
        expected = {0: "a form or a JSON object", 1: "one image"}.get(max_files, "the files of one exam")
        raise BadUpload(400, f"The upload cannot be read. Send {expected}. ({error!s:.300})") from None
    size = sum(len(content) for _, content in files)
    if size > limit:
        raise too_large
    if max_files and not size:
        raise BadUpload(400, "There is no image. Send one as the body, or as a form's file.")
    if columns and len(dict(fields)) < len(fields):
        raise BadUpload(400, "A column is given twice. Send one value for each.")
    return files, dict(fields)


async def _from_form(parser: MultiPartParser, room: int) -> tuple[list[tuple[str, bytes]], list[tuple[str, object]]]:
    parser.spool_max_size = room
    items = (await parser.parse()).multi_items()
    files = [(value.filename or "", await value.read()) for _, value in items if isinstance(value, UploadFile)]
    return files, [(name, value) for name, value in items if isinstance(value, str)]


def _fields_in(body: bytes) -> list[tuple[str, object]]:
    text = body.decode("utf-8-sig").strip()
    if text.startswith("{"):
        return list(json.loads(text, object_pairs_hook=list))
    return list(parse_qsl(text, keep_blank_values=True, strict_parsing=True, errors="strict"))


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
    with_values: Callable[[Source], Source] = lambda source: source
    """It gives an example the values of the request's fields."""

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
            return Files(self.with_values(path), self.contents.__getitem__), {}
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
        return Files(self.with_values(exam), self.contents.__getitem__), dict(left_out)


def _series_of(path: Path, header: Header, content: bytes) -> tuple[str, str]:
    """Return what the files of one series have in common, and its description."""
    if header is not NOT_DICOM:
        return header.series, f"{header.modality} {header.description}".strip() or "DICOM"
    if is_volume_content(content):
        return f"file {path}", path.name
    return "images", "Images that are not DICOM"
