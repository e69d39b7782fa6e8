"""Serving pages: on loopback unless told otherwise, and only to those who ask for this machine."""

import logging
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from dopafed_common.errors import UserError
from dopafed_common.identity.certificates import ip_of, split_address
from dopafed_common.reports.rendering import POLICY

log = logging.getLogger(__name__)

_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_MAX_CONNECTIONS = 32


def bare_app() -> FastAPI:
    """Return a FastAPI app without its documentation pages, which load scripts from outside."""
    return FastAPI(docs_url=None, redoc_url=None, openapi_url=None)


@contextmanager
def hosting(app: FastAPI, address: str, proxy_name: str | None = None, policy: str = POLICY) -> Iterator[str]:
    """Serve `app` on another thread while the block runs, and give its URL. A proxy may ask for it as `proxy_name`."""
    with _listening(address) as listener:
        is_local = _is_local(listener.getsockname()[0])
        if not is_local:
            log.warning("Anyone who can reach %s can use this page. It has no login and no encryption.", address)

        @app.middleware("http")
        async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
            # A web site can point its own name at 127.0.0.1, and a visitor's browser would then let it read the page.
            host = _host_of(request)
            if is_local and not _is_local(host) and host != proxy_name:
                return JSONResponse({"error": "Ask for this page as localhost or by its address."}, 421)
            response = await answer(request)
            response.headers.update(_HEADERS | {"Content-Security-Policy": f"{policy}; frame-ancestors 'none'"})
            return response

        settings = uvicorn.Config(
            app,
            ws="none",
            log_config=None,
            access_log=False,
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=3,
        )
        server = uvicorn.Server(settings)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://{address}/"
        finally:
            server.should_exit = True
            thread.join()


def _listening(address: str) -> socket.socket:
    try:
        host, port = split_address(address)
    except ValueError as error:
        raise UserError(f"The page's address {error} (found {address!r}).") from None
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Cannot listen on {address} ({error.strerror}). Choose another address or port.") from None


def _host_of(request: Request) -> str:
    try:
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _is_local(host: str) -> bool:
    ip = ip_of(host)
    return ip.is_loopback if ip else host == "localhost"
