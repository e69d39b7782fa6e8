"""Taking one file from a request, up to a limit, without it touching the disk."""

from collections.abc import AsyncGenerator

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

# Room for a form's boundaries and the file's name.
_ENVELOPE = 4096


class BadUpload(Exception):
    def __init__(self, status: int, words: str) -> None:
        super().__init__(words)
        self.status = status


async def uploaded(request: Request, limit: int) -> tuple[str, bytes]:
    """The name and the content of a form's file, or else of the whole body."""
    too_large = BadUpload(413, f"The upload is larger than the limit of {limit / 1e6:g} MB. See --max-upload.")
    if int(request.headers.get("content-length", 0)) > limit + _ENVELOPE:
        raise too_large

    async def body() -> AsyncGenerator[bytes, None]:
        size = 0
        async for part in request.stream():
            if (size := size + len(part)) > limit + _ENVELOPE:
                raise too_large
            yield part

    try:
        if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            name, content = await _from_form(MultiPartParser(request.headers, body(), max_files=1, max_fields=8), limit)
        else:
            name, content = "", b"".join([part async for part in body()])
    except (MultiPartException, ValueError, ClientDisconnect) as error:
        raise BadUpload(400, f"The upload cannot be read. Send one image. ({error})") from None
    if len(content) > limit:
        raise too_large
    if not content:
        raise BadUpload(400, "There is no image. Send one as the body, or as a form's file.")
    return name, content


async def _from_form(parser: MultiPartParser, limit: int) -> tuple[str, bytes]:
    parser.spool_max_size = limit + _ENVELOPE
    for _, value in (await parser.parse()).multi_items():
        if isinstance(value, UploadFile):
            return value.filename or "", await value.read()
    return "", b""
