"""A run's report while it runs. It only reads the run folder and the server's status."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fastapi.responses import HTMLResponse

from dopafed_common.hosting import bare_app, hosting
from dopafed_common.reports.folder import ADAPTATION, RESULT, STUDY, read_study, report_of
from dopafed_common.reports.rendering import render
from dopafed_common.reports.report import report
from dopafed_common.reports.result import Outcome, result_of
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.rounds.journal import history_in
from dopafed_server.status import status_of

_WATCHED_FOR = 12.0
"""Seconds. The page loads itself every five, so a browser that has asked within this time is still watching."""


@contextmanager
def live_page(folder: Path, home: ServerHome, address: str) -> Iterator[str]:
    """Serve the report and yield its URL. At the end, the page stays up until those who watch have had the scores."""
    app, last_unfinished = bare_app(), -math.inf

    @app.get("/", response_class=HTMLResponse)
    def page() -> str:
        nonlocal last_unfinished
        if not (folder / RESULT).exists():
            last_unfinished = time.monotonic()
        return page_of(folder, _now(home))

    with hosting(app, address) as url:
        yield url
        time.sleep(max(0.0, last_unfinished + _WATCHED_FOR - time.monotonic()))


def _now(home: ServerHome) -> dict[str, str]:
    """Return what `server status` says of the server and of each hospital in the study."""
    status = status_of(home)
    hospitals = {name: one["in_study"] for name, one in status["hospitals"].items() if one["in_study"]}
    return {"The server": status["doing"] or "starting", **hospitals}


def page_of(folder: Path, status: Mapping[str, str] | None = None) -> str:
    """Return a run folder's report as far as the study has come, or a waiting page if it has not begun."""
    if (folder / ADAPTATION).exists():
        return report_of(folder)
    if not (folder / STUDY).exists():
        return render("dopafed.web", "waiting.html", doing=(status or {}).get("The server"))
    history = history_in(folder)
    if (folder / RESULT).exists():  # Asked second, since the journal goes once the result is there.
        return report_of(folder)
    study = read_study(folder)
    return report(study, result_of(study, Outcome(history=history, test=None)), live=True, status=status)
