"""`serve`: a page and a JSON route that classify an uploaded image or exam. Nothing of it is kept."""

import asyncio
import base64
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse

from dopafed.tools.web.answers import reply_to
from dopafed.tools.web.exams import exam_of, one_file
from dopafed.tools.web.hosting import bare_app
from dopafed.tools.web.uploads import BadUpload, uploaded
from dopafed_common.data.limits import MOST_SLICES, ImageError
from dopafed_common.models.classifier import Classifier
from dopafed_common.results.adaptation import Adaptation
from dopafed_common.results.pages.rendering import render
from dopafed_common.results.result import Result

_WARNING = "A research model, and not a medical device."


def classifying_app(model: Classifier, result: Result | Adaptation, report: str, limit: int) -> FastAPI:
    app, by_exam, _ = bare_app(), model.spec.input.per.has_several_views, model.reader  # The backbone loads now.
    warning = f"{_WARNING} {model.warning or ''}".strip()
    # A small file can be a very large picture, so only one is in memory at a time.
    turn = asyncio.Lock()

    def classify(uploads: list[tuple[str, bytes]]) -> tuple[dict[str, Any], dict[str, str]]:
        files, left_out = exam_of(uploads, model.spec.scope) if by_exam else (one_file(*uploads[0]), {})
        answer, png, caption = reply_to(model, files)
        answer |= {"warning": warning} | ({"left_out": left_out} if by_exam else {})
        return answer, {"name": caption or uploads[0][0], "picture": base64.b64encode(png).decode()}

    async def answered(request: Request) -> tuple[int, dict[str, Any], dict[str, str]]:
        """The status, the JSON, and what only the page shows."""
        try:
            uploads = await uploaded(request, limit, MOST_SLICES if by_exam else 1)
            async with turn:
                return 200, *await run_in_threadpool(classify, uploads)
        except (BadUpload, ImageError) as error:
            return error.status if isinstance(error, BadUpload) else 422, {"error": str(error)}, {}

    def page(answer: dict[str, Any], upload: dict[str, str]) -> str:
        values = {"model": model, "result": result, "limit": limit, "answer": answer, "upload": upload}
        return render("dopafed.tools.web", "classify.html", by_exam=by_exam, **values)

    app.get("/", response_class=HTMLResponse)(lambda: page({}, {}))
    app.get("/report", response_class=HTMLResponse)(lambda: report)

    @app.post("/")
    async def as_page(request: Request) -> Response:
        status, answer, upload = await answered(request)
        return HTMLResponse(page(answer, upload), status)

    @app.post("/predict")
    async def as_json(request: Request) -> Response:
        status, answer, _ = await answered(request)
        return JSONResponse(answer, status)

    return app
