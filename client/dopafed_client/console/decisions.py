"""The console's forms, and the pages of their outcomes.

Patients' ids come in a form's body, so no proxy's log of addresses has them.
"""

import secrets
from collections.abc import Mapping
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from dopafed_client.boundary.entries import Decider
from dopafed_client.consent import approval, exclusion, outcomes
from dopafed_client.consent.page_wording import for_a_page
from dopafed_client.consent.patient_ids import checked_ids, matches_in_words, refuse_known_id
from dopafed_client.consent.typed_values import parsed_aliases
from dopafed_client.consent.uses import histories, history_in_words
from dopafed_client.console.jobs import Job, Jobs, SentForm, State
from dopafed_client.console.pages import form_choices, page, study_labels
from dopafed_client.home.folder import NodeHome
from dopafed_common.errors import UserError

OUTCOMES = "/outcomes"
_PATIENCE = 3
_MAX_LINES = 50
_OTHER_LOGIN = "That form is from an earlier login, so nothing was done. Check it, and send it again."

Fields = Mapping[str, str]


async def form_fields(request: Request) -> Fields:
    """Return the text fields of a request's form."""
    return {name: value for name, value in (await request.form()).items() if isinstance(value, str)}


async def own_form(request: Request) -> Fields:
    """Return a form's fields. Refuse a form that the console itself has not shown in this session."""
    fields = await form_fields(request)
    if not _has_own_token(request, fields):
        raise HTTPException(403, "That form is not from this login. Load the page again.")
    return fields


def _has_own_token(request: Request, fields: Fields) -> bool:
    return secrets.compare_digest(fields.get("token", "").encode(), request.state.session.form_token.encode())


def _approve(home: NodeHome, job: Job) -> list[str]:
    fields = job.form.fields
    entry = approval.approve(
        home,
        fields.get("digest", ""),
        fields.get("dataset") or None,
        changed_keys="changed_keys" in fields,
        aliases=parsed_aliases(_lines(fields, "aliases")),
        series_aliases=parsed_aliases(_lines(fields, "series_aliases"), "--series-alias"),
        channel_aliases=parsed_aliases(_lines(fields, "channel_aliases"), "--channel-alias"),
        column_aliases=parsed_aliases(_lines(fields, "column_aliases"), "--column-alias"),
        confirm=lambda uses: job.ask(_shortened(uses)),
        progress=job.advance,
    )
    return [outcomes.approved(home, entry)]


def _shortened(uses: list[str]) -> list[str]:
    lines = [for_a_page(line) for line in uses[:_MAX_LINES]]
    if len(uses) > _MAX_LINES:
        lines.append(f"There are {len(uses) - _MAX_LINES:,} more such lines.")
    return lines


def _decline(home: NodeHome, job: Job) -> list[str]:
    return [outcomes.declined(approval.decline(home, job.form.fields.get("digest", "")))]


def _withdraw(home: NodeHome, job: Job) -> list[str]:
    return [outcomes.withdrawn(approval.withdraw(home, job.form.fields.get("digest", "")))]


def _exclude(home: NodeHome, job: Job) -> list[str]:
    fields = job.form.fields
    outcome = exclusion.exclude(
        home,
        checked_ids(_lines(fields, "patients")),
        fields.get("dataset") or None,
        confirm=lambda matches: job.ask(["\n".join(matches_in_words(matches))]),
    )
    for caution in outcome.cautions:
        job.warn(caution)
    return ["\n".join(matches_in_words(outcome.matches)), *outcomes.excluded(outcome)]


def _look_up(home: NodeHome, job: Job) -> list[str]:
    fields = job.form.fields
    found = histories(home, checked_ids(_lines(fields, "patients")), fields.get("dataset") or None)
    return ["\n".join(history_in_words(history)) for history in found]


def _lines(fields: Fields, name: str) -> list[str]:
    return [line for line in fields.get(name, "").splitlines() if line.strip()]


_WORK = {"approve": _approve, "decline": _decline, "withdraw": _withdraw, "exclude": _exclude, "lookup": _look_up}


def _sent_form(action: str, fields: Fields) -> SentForm:
    if action not in _WORK:
        raise HTTPException(404, "There is no such form.")
    typed = {name: value for name, value in fields.items() if name not in ("token", "form_number")}
    return SentForm(action, typed, fields.get("form_number") or secrets.token_hex(16))


def _address_of(job: Job) -> str:
    """Give a job a moment to finish, and return the address of its page."""
    job.wait(_PATIENCE)
    return f"{OUTCOMES}/{job.id}"


def refused_form(jobs: Jobs, user: str, action: str, fields: Fields) -> str:
    """Keep a form that was sent without a login, and do not run it. Return the address at which it is shown."""

    def refuse(job: Job) -> list[str]:
        raise UserError(_OTHER_LOGIN)

    return _address_of(jobs.start(user, _sent_form(action, fields), refuse))


def forms(home: NodeHome, jobs: Jobs) -> APIRouter:
    """Return the routes that take the forms and show their outcomes."""
    router = APIRouter()

    def work(job: Job) -> list[str]:
        deciding = NodeHome(home.folder.parent, Decider.of(job.user, "console", job.form.fields.get("note")))
        refuse_known_id(deciding)
        return _WORK[job.form.action](deciding, job)

    def outcome_page(request: Request, job: Job, state: State, status: int = 200) -> Response:
        digest = job.form.fields.get("digest", "")
        study = study_labels(home, [digest]).get(digest)
        choices = form_choices(home, digest) if state.kind == "refused" else None
        return page(request, "outcome.html", status, job=job, state=state, study=study, choices=choices)

    @router.post("/do/{action}")
    def take(request: Request, action: str, fields: Annotated[Fields, Depends(form_fields)]) -> Response:
        user, form = request.state.session.user, _sent_form(action, fields)
        if _has_own_token(request, fields):
            return RedirectResponse(_address_of(jobs.start(user, form, work)), 303)
        earlier = jobs.sent_before(user, form)
        if earlier:
            return RedirectResponse(_address_of(earlier), 303)
        return outcome_page(request, Job(user, form), State("refused", [_OTHER_LOGIN]), 403)

    @router.get(OUTCOMES)
    def activity(request: Request) -> Response:
        own = jobs.of(request.state.session.user)
        labels = study_labels(home, [job.form.fields.get("digest", "") for job in own])
        rows = [(job, labels.get(job.form.fields.get("digest", ""))) for job in own]
        return page(request, "activity.html", rows=rows)

    @router.get(OUTCOMES + "/{job_id}")
    def outcome(request: Request, job_id: str) -> Response:
        job = jobs.find(request.state.session.user, job_id)
        if job is None:
            return page(request, "forgotten.html", 404)
        return outcome_page(request, job, job.state)

    @router.post(OUTCOMES + "/{job_id}")
    def answer(request: Request, job_id: str, fields: Annotated[Fields, Depends(form_fields)]) -> Response:
        job = jobs.find(request.state.session.user, job_id)
        if job is None:
            return page(request, "forgotten.html", 404)
        if _has_own_token(request, fields):  # After an earlier login's answer, the page asks again.
            job.answer(fields.get("answer") == "confirm")
        return RedirectResponse(_address_of(job), 303)

    return router
