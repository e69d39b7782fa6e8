"""The console's pages. None of them changes anything, except that to open a review marks it as read."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from dopafed_client.consent.cards import CHANGED, fingerprints
from dopafed_client.consent.export import as_json
from dopafed_client.consent.ledger_page import budgets, ledger_page
from dopafed_client.consent.outcomes import NOT_RECALLED
from dopafed_client.consent.page_wording import for_a_page
from dopafed_client.consent.review import review_of
from dopafed_client.consent.statement import HEADER, charge_of, decisions, study_label, study_state
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.status import status_of
from dopafed_common.errors import UserError
from dopafed_common.reports.folder import RESULT, report_of
from dopafed_common.reports.rendering import render


def page(request: Request, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    """Render a template with `values`, and with what the frame of every page needs."""
    session = getattr(request.state, "session", None)
    own_jobs = request.app.state.jobs.of(session.user) if session else []
    values |= {
        "session": session,
        "hospital": request.app.state.hospital,
        "unfinished": [job for job in own_jobs if not job.state.is_final and job is not values.get("job")],
        "form_number": secrets.token_hex(16),
        "for_a_page": for_a_page,
    }
    return HTMLResponse(render(__package__, template, **values), status)


def study_labels(home: NodeHome, digests: Iterable[str]) -> dict[str, str]:
    """Return the label of each of these studies that can be read."""
    labels = {}
    for digest in set(digests):
        with suppress(UserError):
            labels[digest] = study_label(home.proposal(digest).terms.name, digest)
    return labels


def form_choices(home: NodeHome, digest: str = "") -> dict[str, Any]:
    """Return what the forms offer, for one study if a digest is given."""
    has_changed_keys = False
    with home.ledger() as ledger:
        datasets = list(ledger.datasets())
        numberings = datasets if any(ledger.caps().other_numberings.values()) else []
        with suppress(UserError):
            has_changed_keys = CHANGED in fingerprints(home, ledger, home.proposal(digest).terms).values()
    return {"digest": digest, "datasets": datasets, "numberings": numberings, "has_changed_keys": has_changed_keys}


def pages(home: NodeHome) -> APIRouter:
    """Return the routes of the pages that only show something."""
    router = APIRouter()

    @router.get("/")
    def requests(request: Request) -> Response:
        rows = []
        with home.ledger() as ledger:
            for digest in reversed(home.proposal_digests()):
                name, institution = "A proposal that cannot be read", None
                with suppress(UserError):
                    terms = home.proposal(digest).terms
                    name, institution = terms.name, terms.about.institution
                rows.append((digest, study_label(name, digest), institution, study_state(ledger, digest)))
        return page(request, "requests.html", rows=rows, problems=status_of(home)["problems"])

    @router.get("/studies/{digest}")
    def study(request: Request, digest: str) -> Response:
        if digest not in home.proposal_digests():
            raise UserError("No proposed study has that digest.")
        review = review_of(home, digest)
        heading, has_report = review.heading, False
        with home.ledger() as ledger:
            account = ledger.accounts().get(digest)
            told = decisions(ledger.entries(), digest)
            charge = charge_of(ledger, account) if account else "nothing"
            with suppress(UserError):
                proposal = home.proposal(digest)
                has_report = (home.run_folder(proposal) / RESULT).exists()
                if told:
                    heading = f"Study {proposal.terms.name}: {study_state(ledger, digest)}"
        return page(
            request,
            "study.html",
            review=review,
            heading=heading,
            decisions=[HEADER, *told],
            charge=charge,
            has_report=has_report,
            is_open=account and not account.closed,
            choices=form_choices(home, digest),
        )

    @router.get("/budgets")
    def caps(request: Request) -> Response:
        with home.ledger() as ledger:
            return page(request, "budgets.html", budgets=budgets(ledger, ledger.entries()))

    @router.get("/patients")
    def patients(request: Request) -> Response:
        excluded = status_of(home)["excluded"]
        return page(request, "patients.html", excluded=excluded, choices=form_choices(home), not_recalled=NOT_RECALLED)

    @router.get("/ledger")
    def decided(request: Request) -> Response:
        with home.ledger() as ledger:
            rows = [HEADER, *reversed(decisions(ledger.entries()))]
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

    return router
