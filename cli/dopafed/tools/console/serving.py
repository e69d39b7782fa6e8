"""The console's door: the login, and the checks that every request must pass."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, NoReturn
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, Form, Request, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException

from dopafed.tools.console.decisions import forms, own_form
from dopafed.tools.console.pages import page, pages
from dopafed.tools.console.sessions import Sessions
from dopafed.tools.console.users import Users
from dopafed.tools.web.hosting import bare_app, hosting
from dopafed_client.home.folder import NodeHome
from dopafed_common.errors import UserError

log = logging.getLogger(__name__)

_LARGEST_FORM = 2**20
_LOGIN = "/login"


def serve_console(home: NodeHome, port: int, url: str | None) -> NoReturn:
    with console(home, port, url) as local:
        log.info("The console is at %s. Stop it with Ctrl-C.", url or local)
        while True:
            time.sleep(3600)


@contextmanager
def console(home: NodeHome, port: int, url: str | None = None) -> Iterator[str]:
    """`url` is where the hospital's proxy shows it. Gives the address on loopback."""
    users, origin = Users(home), url and _origin_of(url)
    if not users.hashes():
        raise UserError("Nobody could log in. First run: dopafed node console --add-user NAME")
    app = _app(home, Sessions(users), origin, f"dopafed-{port}")
    with hosting(app, f"127.0.0.1:{port}", urlsplit(origin).hostname if origin else None) as local:
        yield local


def _origin_of(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url.strip().lower())
        if parts.scheme == "https" and parts.hostname and parts.path in ("", "/") and not parts.username:
            return f"https://{parts.netloc.removesuffix(':443')}"
    raise UserError(f"--url should be https://HOST with no path, since passwords go there (found {url!r}).")


def _app(home: NodeHome, sessions: Sessions, origin: str | None, cookie: str) -> FastAPI:
    app = bare_app()
    app.state.hospital = home.membership.hospital

    def refusal(request: Request, status: int, words: str) -> Response:
        return page(request, "outcome.html", status, outcome={"error": words, "lines": [], "warnings": []})

    @app.middleware("http")
    async def door(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        headers = request.headers
        if request.method != "GET":
            # Another port of this machine counts as the same site, so the cookie's own rule is not enough.
            if headers.get("origin", "null") not in (f"http://{headers.get('host')}", origin):
                return refusal(
                    request, 403, "That form came from another site. Behind a proxy, the console needs --url."
                )
            if int(headers.get("content-length", _LARGEST_FORM + 1)) > _LARGEST_FORM or "transfer-encoding" in headers:
                return refusal(request, 413, "That form is larger than the limit of 1 MB. Send it in parts.")
        try:
            request.state.session = sessions.find(request.cookies.get(cookie, ""))
            if request.state.session is None and request.url.path != _LOGIN:
                if request.method == "GET":
                    return RedirectResponse(_LOGIN, 303)
                return page(
                    request, "login.html", 401, error="Your login has ended, and nothing was done. Log in again."
                )
            return await answer(request)
        except UserError as error:
            return refusal(request, 400, str(error))

    @app.exception_handler(HTTPException)
    def refused(request: Request, error: HTTPException) -> Response:
        return refusal(request, error.status_code, error.detail)

    @app.get(_LOGIN)
    def ask(request: Request) -> Response:
        return page(request, "login.html", error=None)

    @app.post(_LOGIN)
    def log_in(request: Request, name: Annotated[str, Form()] = "", password: Annotated[str, Form()] = "") -> Response:
        try:
            session = sessions.log_in(name, password)
        except UserError as error:
            return page(request, "login.html", 401, error=str(error))
        response, is_encrypted = RedirectResponse("/", 303), request.headers["origin"] == origin
        response.set_cookie(cookie, session.cookie, httponly=True, samesite="strict", secure=is_encrypted)
        return response

    @app.post("/logout", dependencies=[Depends(own_form)])
    def log_out(request: Request) -> Response:
        sessions.log_out(request.state.session)
        return RedirectResponse(_LOGIN, 303)

    app.include_router(pages(home))
    app.include_router(forms(home))
    return app
