"""The console's pages. None of them changes anything, except that to open a review marks it as read."""

from contextlib import closing, suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from dopafed_client.consent.decisions import decisions, study_label
from dopafed_client.consent.export import as_json
from dopafed_client.consent.ledger_page import budgets, ledger_page
from dopafed_client.consent.outcomes import NOT_RECALLED
from dopafed_client.consent.review import review_of, state_in_review
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.status import status_of
from dopafed_common.errors import UserError
from dopafed_common.results.folder import RESULT, report_of
from dopafed_common.results.pages.rendering import render


def page(request: Request, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    session, hospital = getattr(request.state, "session", None), request.app.state.hospital
    return HTMLResponse(render(__package__, template, session=session, hospital=hospital, **values), status)


def pages(home: NodeHome) -> APIRouter:
    router = APIRouter()

    @router.get("/")
    def requests(request: Request) -> Response:
        rows = []
        with closing(home.ledger()) as ledger:
            for digest in reversed(home.proposal_digests()):
                name, institution = "A proposal that cannot be read", None
                with suppress(UserError):
                    terms = home.proposal(digest).terms
                    name, institution = terms.name, terms.about.institution
                rows.append((digest, study_label(name, digest), institution, state_in_review(ledger, digest)))
        return page(request, "requests.html", rows=rows, problems=status_of(home)["problems"])

    @router.get("/studies/{digest}")
    def study(request: Request, digest: str) -> Response:
        if digest not in home.proposal_digests():
            raise UserError("No proposed study has that digest.")
        with closing(home.ledger()) as ledger:
            account, datasets = ledger.accounts().get(digest), list(ledger.datasets())
        values = {"is_open": account and not account.closed, "datasets": datasets}
        return page(request, "study.html", review=review_of(home, digest), **values)

    @router.get("/budgets")
    def caps(request: Request) -> Response:
        with closing(home.ledger()) as ledger:
            return page(request, "budgets.html", budgets=budgets(ledger, ledger.entries()))

    @router.get("/patients")
    def patients(request: Request) -> Response:
        with closing(home.ledger()) as ledger:
            numberings = list(ledger.datasets()) if any(ledger.caps().other_numberings.values()) else []
        values = {"excluded": status_of(home)["excluded"], "numberings": numberings, "not_recalled": NOT_RECALLED}
        return page(request, "patients.html", **values)

    @router.get("/ledger")
    def decided(request: Request) -> Response:
        with closing(home.ledger()) as ledger:
            rows = [("Time", "Decision", "By", "Note"), *reversed(decisions(ledger.entries()))]
            return page(request, "decisions.html", rows=rows, head=ledger.head())

    @router.get("/ledger.html")
    def to_file() -> Response:
        return HTMLResponse(ledger_page(home))

    @router.get("/ledger.json")
    def to_audit() -> Response:
        return Response(as_json(home), headers={"Content-Disposition": "attachment"}, media_type="application/json")

    @router.get("/results")
    def results(request: Request) -> Response:
        rows = [
            (one.digest, study_label(one.terms.name, one.digest), home.run_folder(one))
            for one in reversed(home.proposals())
            if (home.run_folder(one) / RESULT).exists()
        ]
        return page(request, "results.html", rows=rows)

    @router.get("/results/{digest}")
    def report(digest: str) -> Response:
        return HTMLResponse(report_of(home.run_folder(home.proposal(digest))))

    @router.get("/outcomes/{number}")
    def outcome(request: Request, number: int) -> Response:
        if number not in range(len(jobs := request.state.session.jobs)):
            raise UserError("That outcome is no longer kept. The ledger has every decision.")
        return page(request, "outcome.html", outcome=jobs[number].result() if jobs[number].done() else None)

    return router
