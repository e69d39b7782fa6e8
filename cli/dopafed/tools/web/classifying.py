"""`serve`: a page and a JSON route that classify an uploaded image or exam. Nothing of it is kept."""

import asyncio
import base64
import re
import secrets
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse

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
_KEPT_FOR = 10
"""Seconds, for which an answer waits in memory for the browser that is sent to it. It is given once."""
_FOR_THE_PAGE = {400: "That file is empty, or did not arrive whole. Choose an image."}
_ADVICE = re.compile(
    r" (Take it out of the dataset|See --max-upload|It needs a study with .*|Pictures and loops need .*)\.$"
)


def classifying_app(model: Classifier, result: Result | Adaptation, report: str, limit: int) -> FastAPI:
    app, by_exam, _ = bare_app(), model.spec.input.per.has_several_views, model.reader  # The backbone loads now.
    warning = f"{_WARNING} {model.warning or ''}".strip()
    # A small file can be a very large picture, so only one is in memory at a time.
    turn = asyncio.Lock()
    unread: dict[str, Response] = {}
    who = "student" if model.spec.is_student else "model"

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
        return render("dopafed.tools.web", "classify.html", by_exam=by_exam, who=who, **values)

    @app.get("/")
    async def upload_page(answer: str = "") -> Response:
        return unread.pop(answer, None) or HTMLResponse(page({}, {}))

    app.get("/report", response_class=HTMLResponse)(lambda: report)

    @app.post("/")
    async def as_page(request: Request) -> Response:
        status, answer, upload = await answered(request)
        if "error" in answer:
            answer = {"error": _FOR_THE_PAGE.get(status) or _ADVICE.sub("", answer["error"])}
        if "form" not in request.query_params:
            return HTMLResponse(page(answer, upload), status)
        # A browser that went back to the answer of a POST would offer to send the upload again.
        unread[token := secrets.token_urlsafe()] = HTMLResponse(page(answer, upload), status)
        asyncio.get_running_loop().call_later(_KEPT_FOR, unread.pop, token, None)
        return RedirectResponse(f"?answer={token}", 303)

    @app.post("/predict")
    async def as_json(request: Request) -> Response:
        status, answer, _ = await answered(request)
        return JSONResponse(answer, status)

    return app
