"""A study's report while it runs, and the list of a server's studies. They only read run folders and the status."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from fastapi.responses import HTMLResponse

from dopafed_common.hosting import bare_app, hosting
from dopafed_common.reports.folder import ADAPTATION, RESULT, STUDY, read_study, report_of
from dopafed_common.reports.rendering import LIVE_POLICY, render
from dopafed_common.reports.report import report
from dopafed_common.reports.result import Outcome, result_of
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.rounds.journal import history_in
from dopafed_server.status import standing_words, status_of, study_words

_WATCHED_FOR = 12.0
"""Seconds. The page loads itself every five, so a browser that has asked within this time is still watching."""


@contextmanager
def live_page(folder: Path | None, home: ServerHome, address: str) -> Iterator[str]:
    """Serve the report of the study in `folder`, or else the list of studies, and yield the URL.

    At a study's end, the page stays up until those who watch have had the scores.
    """
    app, last_unfinished = bare_app(), -math.inf

    @app.get("/", response_class=HTMLResponse)
    def first_page() -> str:
        nonlocal last_unfinished
        if folder is None:
            return _list_page(status_of(home))
        if not (folder / RESULT).exists():
            last_unfinished = time.monotonic()
        return page_of(folder, _now(status_of(home), folder))

    @app.get("/{digest}", response_class=HTMLResponse)
    def study_page(digest: str) -> str:
        status = status_of(home)
        for study in status["studies"]:
            if folder is None and study["digest"] == digest and study["state"] != "withdrawn":
                return page_of(Path(study["folder"]), _now(status, Path(study["folder"])))
        raise HTTPException(404, "This server has no such study, or it has been withdrawn.")

    with hosting(app, address, policy=LIVE_POLICY) as url:
        yield url
        time.sleep(max(0.0, last_unfinished + _WATCHED_FOR - time.monotonic()))


def _list_page(status: dict[str, Any]) -> str:
    studies = [(study, study_words(status, study)) for study in reversed(status["studies"])]
    return render("dopafed.web", "studies.html", live=True, studies=studies)


def _now(status: dict[str, Any], folder: Path) -> dict[str, str]:
    """Return what `server status` says of a study, and of each hospital in it."""
    for study in status["studies"]:
        if Path(study["folder"]) == folder.resolve():
            return {"The server": study["doing"] or study["state"], **standing_words(status, study)}
    return {"The server": "starting"}


def page_of(folder: Path, status: Mapping[str, str] | None = None) -> str:
    """Return a run folder's report as far as the study has come, or a waiting page if it has not begun."""
    if (folder / ADAPTATION).exists():
        return report_of(folder)
    if not (folder / STUDY).exists():
        return render("dopafed.web", "waiting.html", live=True, doing=(status or {}).get("The server"))
    history = history_in(folder)
    if (folder / RESULT).exists():  # Asked second, since the journal goes once the result is there.
        return report_of(folder)
    study = read_study(folder)
    return report(study, result_of(study, Outcome(history=history, test=None)), live=True, status=status)
