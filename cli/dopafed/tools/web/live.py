"""A run's report while it runs. It only reads the run folder."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import HTMLResponse

from dopafed.tools.web.hosting import bare_app
from dopafed_common.results.folder import ADAPTATION, RESULT, STUDY, read_study, report_of
from dopafed_common.results.pages.rendering import render
from dopafed_common.results.pages.report import report
from dopafed_common.results.result import Outcome, result_of
from dopafed_server.rounds.journal_files import history_in


def live_app(folder: Path) -> FastAPI:
    app = bare_app()
    app.get("/", response_class=HTMLResponse)(lambda: page_of(folder))
    return app


def page_of(folder: Path) -> str:
    if (folder / ADAPTATION).exists():
        return report_of(folder)
    if not (folder / STUDY).exists():
        return render("dopafed.tools.web", "waiting.html")
    history = history_in(folder)
    if (folder / RESULT).exists():  # Asked second, since the journal goes once the result is there.
        return report_of(folder)
    study = read_study(folder)
    return report(study, result_of(study, Outcome(history=history, test=None)), live=True)
