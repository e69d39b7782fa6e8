"""`serve`: a page and a JSON route that classify an uploaded image. Nothing of it is kept."""

import asyncio
import base64
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse

from dopafed.tools.web.hosting import bare_app
from dopafed.tools.web.uploads import BadUpload, uploaded
from dopafed_common.data.images import as_png, decode, resized
from dopafed_common.data.limits import ImageError
from dopafed_common.models.classifier import Classifier
from dopafed_common.results.adaptation import Adaptation
from dopafed_common.results.pages.rendering import render
from dopafed_common.results.result import Result

_WARNING = "A research model, and not a medical device."


def classifying_app(model: Classifier, result: Result | Adaptation, report: str, limit: int) -> FastAPI:
    app, reader = bare_app(), model.reader
    warning = f"{_WARNING} {model.warning or ''}".strip()
    # A small file can be a very large picture, so only one is in memory at a time.
    turn = asyncio.Lock()

    def classify(name: str, content: bytes) -> tuple[dict[str, Any], str]:
        seen = resized(decode(content, name or "The upload", model.spec.ct_window).pixels, model.spec.image_size)
        rows = model.classify(reader.of_resized([seen]))
        probabilities = dict(zip(model.classes, rows[0].tolist(), strict=True))
        answer = {"label": model.labels(rows)[0], "probabilities": probabilities, "warning": warning}
        return answer, base64.b64encode(as_png(seen.transpose(1, 2, 0))).decode()

    async def answered(request: Request) -> tuple[int, dict[str, Any], dict[str, str]]:
        """The status, the JSON, and what only the page shows."""
        try:
            name, content = await uploaded(request, limit)
            async with turn:
                answer, picture = await run_in_threadpool(classify, name, content)
        except (BadUpload, ImageError) as error:
            return error.status if isinstance(error, BadUpload) else 422, {"error": str(error)}, {}
        return 200, answer, {"name": name, "picture": picture}

    def page(answer: dict[str, Any], upload: dict[str, str]) -> str:
        values = {"model": model, "result": result, "limit": limit, "answer": answer, "upload": upload}
        return render("dopafed.tools.web", "classify.html", **values)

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
