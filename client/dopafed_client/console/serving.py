"""The console's door: the login, and the checks that every request must pass."""

import json
import logging
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Annotated, NoReturn
from urllib.parse import parse_qsl, urlsplit

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException

from dopafed_client.consent.page_wording import for_a_page
from dopafed_client.console.decisions import OUTCOMES, Fields, form_fields, forms, own_form, refused_form
from dopafed_client.console.jobs import Jobs
from dopafed_client.console.pages import page, pages
from dopafed_client.console.sessions import Session, Sessions, Users
from dopafed_client.home.folder import NodeHome
from dopafed_common.errors import UserError
from dopafed_common.hosting import bare_app, hosting

log = logging.getLogger(__name__)

_MAX_FORM = 2**20
_LOGIN, _LOGOUT, _PASSWORD = "/login", "/logout", "/password"
_LOGIN_ENDED = "Your login has ended, and nothing was done. Log in again."
_OTHER_SITE = "That form came from another site. Behind a proxy, hospital IT must give the console its address."
_FORMS = "/do/"
_UNSENT = TypeAdapter(tuple[str, dict[str, str]])
_OUTCOME = re.compile(f"{OUTCOMES}/[0-9a-f]{{32}}")
_ONE_YEAR = 365 * 24 * 3600


def serve_console(home: NodeHome, port: int, url: str | None) -> NoReturn:
    """Serve the console until the process is interrupted."""
    with console(home, port, url) as local:
        log.info("The console is at %s. Stop it with Ctrl-C.", url or local)
        while True:
            time.sleep(3600)


@contextmanager
def console(home: NodeHome, port: int, url: str | None = None) -> Iterator[str]:
    """Serve the console on loopback while the block runs, and give its URL. `url` is where a proxy shows it."""
    users, origin = Users(home), url and _origin_of(url)
    if not users.hashes():
        raise UserError("Nobody could log in. First run: dopafed node console --add-user NAME")
    proxy_name = urlsplit(origin).hostname if origin else None
    with closing(Jobs()) as jobs:
        app = _app(home, Sessions(users), jobs, origin, port)
        with hosting(app, f"127.0.0.1:{port}", proxy_name) as local:
            yield local


def _origin_of(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url.strip().lower())
        if parts.scheme == "https" and parts.hostname and parts.path in ("", "/") and not parts.username:
            return f"https://{parts.netloc.removesuffix(':443')}"
    raise UserError(f"--url should be https://HOST with no path, since passwords go there (found {url!r}).")


def _app(home: NodeHome, sessions: Sessions, jobs: Jobs, origin: str | None, port: int) -> FastAPI:
    app = bare_app()
    app.state.hospital = home.membership.hospital
    app.state.jobs = jobs
    cookie, is_encrypted = f"dopafed-{port}", bool(origin)
    if is_encrypted:  # With this prefix, a browser lets no other host of the hospital's domain set the cookie.
        cookie = f"__Host-{cookie}"

    def enter(session: Session, path: str) -> Response:
        response = RedirectResponse(path, 303)
        response.set_cookie(cookie, session.cookie, httponly=True, samesite="strict", secure=is_encrypted)
        return response

    def password_page(request: Request, status: int, error: str | None = None, is_changed: bool = False) -> Response:
        return page(request, "password.html", status, error=error, is_changed=is_changed)

    def refusal(request: Request, status: int, words: str) -> Response:
        heading = "This page cannot be shown" if request.method == "GET" else "Not done"
        return page(request, "refusal.html", status, heading=heading, error=for_a_page(words))

    def login_page(request: Request, status: int, typed: Fields, error: str = "") -> Response:
        """Show the login. It leads on to the outcome at the address `after`, or to the form `unsent`."""
        kept = {name: typed.get(name, "") for name in ("name", "after", "unsent")}
        return page(request, "login.html", status, error=error, **kept)

    async def ask_to_log_in(request: Request) -> Response:
        path = request.scope["path"]
        after = path if _OUTCOME.fullmatch(path) else ""
        if request.method == "GET":
            return RedirectResponse(f"{_LOGIN}?after={after}" if after else _LOGIN, 303)
        unsent = ""
        if path.startswith(_FORMS):
            typed = dict(parse_qsl((await request.body()).decode(errors="replace"), keep_blank_values=True))
            unsent = json.dumps([path.removeprefix(_FORMS), typed])
        return login_page(request, 401, {"after": after, "unsent": unsent}, _LOGIN_ENDED)

    @app.middleware("http")
    async def door(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        headers, path = request.headers, request.scope["path"]
        if request.method != "GET":
            # Another port of this machine counts as the same site, so the cookie's own rule is not enough.
            if headers.get("origin", "null") not in (f"http://{headers.get('host')}", origin):
                return refusal(request, 403, _OTHER_SITE)
            if int(headers.get("content-length", _MAX_FORM + 1)) > _MAX_FORM or "transfer-encoding" in headers:
                return refusal(request, 413, "That form is larger than the limit of 1 MB. Send it in parts.")
        elif headers.get("sec-fetch-site") in ("same-site", "cross-site") and path not in ("/", _LOGIN):
            # Opening a review marks it as read, so another site may link only to the first page.
            return RedirectResponse("/", 303)
        try:
            session = sessions.find(request.cookies.get(cookie, ""))
            request.state.session = session
            if session is None and path != _LOGIN:
                return await ask_to_log_in(request)
            if session and session.has_weak_password and path not in (_LOGIN, _LOGOUT, _PASSWORD):
                return RedirectResponse(_PASSWORD, 303)
            return await answer(request)
        except UserError as error:
            return refusal(request, 400, str(error))

    @app.middleware("http")
    async def require_https(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        response = await answer(request)
        if is_encrypted:
            response.headers["Strict-Transport-Security"] = f"max-age={_ONE_YEAR}"
        return response

    @app.exception_handler(HTTPException)
    def refused(request: Request, error: HTTPException) -> Response:
        return refusal(request, error.status_code, error.detail)

    @app.get(_LOGIN)
    def ask(request: Request, after: str = "") -> Response:
        return login_page(request, 200, {"after": after})

    @app.post(_LOGIN)
    def log_in(request: Request, fields: Annotated[Fields, Depends(form_fields)]) -> Response:
        try:
            session = sessions.log_in(fields.get("name", ""), fields.get("password", ""))
        except UserError as error:
            return login_page(request, 401, fields, str(error))
        if request.state.session:  # This browser was logged in, perhaps as someone else.
            sessions.log_out(request.state.session)
        after = fields.get("after", "")
        with suppress(ValueError, HTTPException):  # Most logins have no form to go back to.
            after = refused_form(jobs, session.user, *_UNSENT.validate_json(fields.get("unsent", "")))
        return enter(session, after if _OUTCOME.fullmatch(after) else "/")

    @app.post(_LOGOUT, dependencies=[Depends(own_form)])
    def log_out(request: Request) -> Response:
        sessions.log_out(request.state.session)
        response = RedirectResponse(_LOGIN, 303)
        response.delete_cookie(cookie, httponly=True, samesite="strict", secure=is_encrypted)
        return response

    @app.get(_PASSWORD)
    def ask_for_password(request: Request) -> Response:
        return password_page(request, 200, is_changed="changed" in request.query_params)

    @app.post(_PASSWORD)
    def change_password(request: Request, fields: Annotated[Fields, Depends(own_form)]) -> Response:
        new = fields.get("new", "")
        if new != fields.get("repeated"):
            return password_page(request, 400, "The two new passwords differ.")
        try:
            session = sessions.change_password(request.state.session, fields.get("current", ""), new)
        except UserError as error:
            return password_page(request, 400, str(error))
        return enter(session, f"{_PASSWORD}?changed")

    app.include_router(pages(home))
    app.include_router(forms(home, jobs))
    return app
