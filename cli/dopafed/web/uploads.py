"""Taking files from a request, up to a limit, without them touching the disk."""

from collections.abc import AsyncGenerator

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

# Room for a form's boundaries and the file's name.
_ENVELOPE, _FURTHER_ENVELOPE = 4096, 512


class BadUpload(Exception):
    def __init__(self, status: int, words: str) -> None:
        super().__init__(words)
        self.status = status


async def uploaded(request: Request, limit: int, most_files: int = 1) -> list[tuple[str, bytes]]:
    """The name and the content of each of a form's files, or else of the whole body. The limit is for them all."""
    too_large = BadUpload(413, f"The upload is larger than the limit of {limit / 1e6:g} MB. See --max-upload.")
    room = limit + _ENVELOPE + (most_files - 1) * _FURTHER_ENVELOPE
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
            files = await _from_form(MultiPartParser(request.headers, body(), max_files=most_files, max_fields=8), room)
        else:
            files = [("", b"".join([part async for part in body()]))]
    except (MultiPartException, ValueError, ClientDisconnect) as error:
        wanted = "one image" if most_files == 1 else "the files of one exam"
        raise BadUpload(400, f"The upload cannot be read. Send {wanted}. ({error})") from None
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
