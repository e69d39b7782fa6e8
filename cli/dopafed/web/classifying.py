"""`serve`: a page and a JSON route that answer for an uploaded image, exam or volume. Nothing reaches the disk."""

import asyncio
import base64
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse

from dopafed.web.answers import KEPT_MINUTES, Recent, Reply, Submission, as_csv, reply_to
from dopafed.web.uploads import BadUpload, Upload, uploaded
from dopafed_common.data.column_values import ValueReader
from dopafed_common.data.limits import MAX_SLICES, ImageError
from dopafed_common.errors import UserError
from dopafed_common.hosting import bare_app
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.adaptation import Adaptation
from dopafed_common.reports.overlays import legend
from dopafed_common.reports.rendering import render
from dopafed_common.reports.result import Result

_WARNING = "A research model, and not a medical device."
_GONE = f"That answer is no longer kept. An answer stays for at most {KEPT_MINUTES} minutes. Upload the files again."
_FOR_THE_PAGE = {400: "That file is empty, or did not arrive whole. Choose it again."}
_ADVICE = re.compile(
    r" (Take it out of the dataset|See --max-upload|It needs a study with .*|Images and loops need .*)\.$"
)


class _Answering:
    """Turns requests into submissions, and those into replies."""

    def __init__(self, model: Classifier, limit: int, channel_aliases: Mapping[str, str] | None) -> None:
        self._model, self._limit, self._channel_aliases = model, limit, channel_aliases
        per = model.spec.example
        self._by_exam = per.unit == "exam" and per.has_images
        self._max_files = MAX_SLICES if self._by_exam else int(per.has_images)
        self._values = ValueReader(per.cut.covariates)
        # A small file can be a very large image, so only one is decoded at a time.
        self._turn = asyncio.Lock()

    async def received(self, request: Request) -> Submission:
        """Return the request's files and fields. If they are refused, the submission has that as its reply."""
        try:
            files, fields = await uploaded(request, self._limit, self._max_files, len(self._model.spec.inputs))
            files = files or [("the form", b"")]
            name = files[0][0] if len(files) == 1 else f"{len(files):,} files"
            upload = Upload.of_image(*files[0])
            if self._by_exam:
                async with self._turn:
                    scope = self._model.spec.scope
                    upload = await run_in_threadpool(Upload.of_exam, files, scope, self._channel_aliases)
            upload.with_values = partial(self._values.with_given, given=fields)
            return Submission(name, upload, fields)
        except (BadUpload, ImageError) as error:
            status = error.status if isinstance(error, BadUpload) else 422
            return Submission(replies={None: (status, Reply({"error": str(error)}))})

    async def reply(self, submission: Submission, series: int | None, with_frames: bool = True) -> tuple[int, Reply]:
        """Return the HTTP status and the reply. Each is computed once."""
        if not submission.upload.contents:
            return submission.replies[None]
        if series in submission.replies:
            return submission.replies[series]
        async with self._turn:
            found = await run_in_threadpool(self._computed, submission.upload, series, with_frames)
        if found[0] == 200:
            submission.replies[series] = found
        return found

    def _computed(self, upload: Upload, series: int | None, with_frames: bool) -> tuple[int, Reply]:
        try:
            files, left_out = upload.files(series, takes_several=self._model.pools_instances)
            reply = reply_to(self._model, files, with_frames)
        except UserError as error:
            return 422, Reply({"error": str(error)})
        if self._by_exam:
            reply.answer["left_out"] = left_out
        return 200, reply


def classifying_app(
    model: Classifier,
    result: Result | Adaptation,
    report: str,
    limit: int,
    channel_aliases: Mapping[str, str] | None = None,
) -> FastAPI:
    """Return the app that serves a model and its `report` page, and takes uploads of at most `limit` bytes."""
    app, _ = bare_app(), model.reader  # The backbone loads now.
    answering, recent = _Answering(model, limit, channel_aliases), Recent()

    def page(status: int = 200, **values: Any) -> Response:
        fixed = {"model": model, "result": result, "limit": limit, "minutes": KEPT_MINUTES, "legend": legend}
        values = {"reply": None, "error": "", "token": "", "series": [], "chosen": None, "fields": {}} | values
        return HTMLResponse(render("dopafed.web", "classify.html", **fixed, **values), status)

    async def answer_page(token: str, series: int | None = None, frame: int | None = None) -> Response:
        submission = recent.get(token)
        if submission is None:
            return page(404, error=_GONE)
        status, reply = await answering.reply(submission, series)
        shown: dict[str, Any] = {
            "token": token,
            "name": submission.name,
            "series": submission.upload.series,
            "chosen": series,
            "fields": submission.fields,
        }
        if status != 200:
            return page(status, error=_FOR_THE_PAGE.get(status) or _ADVICE.sub("", reply.answer["error"]), **shown)
        place = reply.first if frame is None else min(max(frame, 0), len(reply.frames) - 1)
        shown["heat_map"] = base64.b64encode(reply.heat_map).decode()
        png = base64.b64encode(reply.frames[place].png).decode() if reply.frames else ""
        return page(reply=reply, place=place, png=png, **shown)

    @app.exception_handler(RequestValidationError)
    async def bad_address(request: Request, error: RequestValidationError) -> Response:
        return JSONResponse({"error": "In the address, series and frame should be whole numbers."}, 400)

    @app.get("/")
    async def home(answer: str = "", series: int | None = None, frame: int | None = None) -> Response:
        return await answer_page(answer, series, frame) if answer else page()

    app.get("/report", response_class=HTMLResponse)(lambda: report)

    @app.post("/")
    async def as_page(request: Request) -> Response:
        token = recent.keep(await answering.received(request))
        if "form" not in request.query_params:
            return await answer_page(token)
        # A browser that went back to the answer of a POST would offer to send the upload again.
        return RedirectResponse(f"?answer={token}", 303)

    @app.post("/forget")
    async def forget(answer: str = "") -> Response:
        recent.forget(answer)
        return RedirectResponse(".", 303)

    @app.get("/download")
    async def download(what: str = "", answer: str = "", series: int | None = None) -> Response:
        submission = recent.get(answer)
        if submission is None:
            return page(404, error=_GONE)
        status, reply = await answering.reply(submission, series)
        if status == 200 and what == "csv":
            name = submission.upload.series[series - 1].description if series else submission.name
            return _attachment("answer.csv", as_csv(model, name, reply), "text/csv; charset=utf-8")
        if what == "mask" and "mask" in reply.answer:
            mask = reply.answer["mask"]
            return _attachment(mask["name"], base64.b64decode(mask["base64"]), "application/octet-stream")
        return page(404, error="That answer has no such file.")

    @app.post("/predict")
    async def as_json(request: Request, series: int | None = None) -> Response:
        submission = await answering.received(request)
        status, reply = await answering.reply(submission, series, with_frames=False)
        if status == 200:
            reply.answer["warning"] = " ".join(filter(None, (reply.warning, _WARNING, model.warning)))
        if submission.upload.series:
            reply.answer["series"] = [one.description for one in submission.upload.series]
        return JSONResponse(reply.answer, status)

    return app


def _attachment(name: str, content: bytes, media_type: str) -> Response:
    """Return a file to download. `name` goes into a header, so it must never be a user's text."""
    return Response(content, media_type=media_type, headers={"Content-Disposition": f'attachment; filename="{name}"'})
