"""A run's report while it runs. It only reads the run folder."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import HTMLResponse

from dopafed.web.hosting import bare_app
from dopafed_common.pages.rendering import render
from dopafed_common.pages.report import report
from dopafed_common.results.folder import RESULT, STUDY, read_looks, read_result, read_study
from dopafed_common.results.result import Outcome, result_of
from dopafed_server.rounds.journal import history_in


def live_app(folder: Path) -> FastAPI:
    app = bare_app()
    app.get("/", response_class=HTMLResponse)(lambda: page_of(folder))
    return app


def page_of(folder: Path) -> str:
    if not (folder / STUDY).exists():
        return render("dopafed.web", "waiting.html")
    study, history = read_study(folder), history_in(folder)
    if (folder / RESULT).exists():  # Asked second, since the journal goes once the result is there.
        return report(study, read_result(folder), read_looks(folder))
    return report(study, result_of(study, Outcome(history=history, test=None)), live=True)
