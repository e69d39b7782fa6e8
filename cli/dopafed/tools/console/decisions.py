"""The console's forms. Patients' ids come in a form's body, so no proxy's log of addresses has them."""

import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from dopafed.tools.console.jobs import Outcome, started
from dopafed.tools.typed_values import parsed_aliases
from dopafed_client.boundary.entries import Decider
from dopafed_client.consent import approval, exclusion, outcomes
from dopafed_client.consent.id_lists import checked_ids
from dopafed_client.consent.uses import histories, history_in_words
from dopafed_client.home.folder import NodeHome

_PATIENCE = 15

Fields = Mapping[str, str]


async def own_form(request: Request) -> Fields:
    """The fields of a form that the console itself has shown in this session."""
    fields = {name: value for name, value in (await request.form()).items() if isinstance(value, str)}
    if not secrets.compare_digest(fields.get("token", "").encode(), request.state.session.form_token.encode()):
        raise HTTPException(403, "That form is not from this login. Load the page again.")
    return fields


def _approve(home: NodeHome, fields: Fields) -> Outcome:
    digest = fields.get("digest", "")
    entry = approval.approve(
        home,
        digest,
        fields.get("dataset") or None,
        changed_keys="changed_keys" in fields,
        aliases=parsed_aliases(_lines(fields, "aliases")),
        series_aliases=parsed_aliases(_lines(fields, "series_aliases"), "--series-alias"),
        column_aliases=parsed_aliases(_lines(fields, "column_aliases"), "--column-alias"),
    )
    return Outcome([outcomes.approved(home, entry)])


def _decline(home: NodeHome, fields: Fields) -> Outcome:
    return Outcome([outcomes.declined(approval.decline(home, fields.get("digest", "")))])


def _withdraw(home: NodeHome, fields: Fields) -> Outcome:
    return Outcome([outcomes.withdrawn(approval.withdraw(home, fields.get("digest", "")))])


def _exclude(home: NodeHome, fields: Fields) -> Outcome:
    done = exclusion.exclude(home, checked_ids(_lines(fields, "patients")), fields.get("dataset") or None)
    return Outcome(outcomes.excluded(done), outcomes.exclusion_warnings(done))


def _look_up(home: NodeHome, fields: Fields) -> Outcome:
    found = histories(home, checked_ids(_lines(fields, "patients")), fields.get("dataset") or None)
    return Outcome(["\n".join(history_in_words(history)) for history in found])


def _lines(fields: Fields, name: str) -> list[str]:
    return [line for line in fields.get(name, "").splitlines() if line.strip()]


_ACTIONS: dict[str, Callable[[NodeHome, Fields], Outcome]] = {
    "approve": _approve,
    "decline": _decline,
    "withdraw": _withdraw,
    "exclude": _exclude,
    "lookup": _look_up,
}


def forms(home: NodeHome) -> APIRouter:
    router = APIRouter()

    @router.post("/do/{action}")
    def take(request: Request, action: str, fields: Annotated[Fields, Depends(own_form)]) -> Response:
        if action not in _ACTIONS:
            raise HTTPException(404, "There is no such form.")
        session = request.state.session
        deciding = NodeHome(home.folder.parent, Decider.of(session.user, "console", fields.get("note")))
        session.jobs.append(job := started(lambda: _ACTIONS[action](deciding, fields)))
        wait([job], _PATIENCE)
        return RedirectResponse(f"/outcomes/{session.jobs.index(job)}", 303)

    return router
