"""`server status` and `server studies`: what the server is doing, and who is holding it up."""

from collections.abc import Iterator, Sequence
from typing import Any

from dopafed_common.display import duration
from dopafed_common.study.plan import PrivacyPlan
from dopafed_server.control import Control, Status
from dopafed_server.enrolment.cards import MissingCards, missing_cards
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.studies import Listed, Studies

_NEED_A_PERSON = {
    "declined": "has declined the study",
    "over the cap": "has too little privacy budget left for the study",
    "closed": "has withdrawn from the study, or restored a backup",
    "local fault": "has a fault, which only its own log explains",
    "not listed": "has other keys than the study lists",
    "malformed": "cannot read the study, perhaps since it has another version of dopafed",
    "failed too often": "has failed too many rounds, and is asked only if the others are too few",
}
_MEANINGS = _NEED_A_PERSON | {
    "ready": "is ready",
    "not connected": "is not connected",
    "unreachable": "is not connected",
    "revoked": "has been revoked",
    "asked": "has just been asked",
    "unread": "has not read the request yet",
    "not approved": "has read the request, and has not approved it yet",
    "preparing": "has approved, and is getting its data ready",
    "needs public images": "is about to receive the public images",
    "receiving the public images": "is receiving the public images",
    "resting": "has kept the others waiting, and is left out of some rounds",
    "no answer in time": "did not answer its last request in time",
}
_FAILED = "failed its last round"


def status_of(home: ServerHome) -> dict[str, Any]:
    """Return the status as `--json` prints it."""
    control, listed = Control(home), Studies(home).all()
    status, is_running, revoked = control.status(), control.is_running(), home.revoked()
    studies = [_of_study(one, status, revoked) for one in listed]
    problems = list(_of_the_server(control, status))
    for one, shown in zip(listed, studies, strict=True):
        # An earlier study from a file was left for the latest one, so nobody expects it to run.
        problems += _of_a_study(one, shown, status, is_running, one.is_submitted or one is listed[-1])
    wanted = [place for place, one in enumerate(listed) if one.state != "withdrawn"]
    latest, study = (listed[wanted[-1]], studies[wanted[-1]]) if wanted else (None, None)
    reasons, enrolments = study["hospitals"] if study else {}, home.standing()
    hospitals = {
        name: {
            "enrolment": enrolments.get(name, "not invited"),
            "connected": bool(status and name in status.connected),
            "silent_seconds": status.silent.get(name) if status else None,
            "in_study": reasons.get(name),
        }
        for name in sorted(enrolments.keys() | {name for one in studies for name in one["hospitals"]})
    }
    if latest and latest.plan.hospitals and latest.is_open:
        cards = missing_cards(home, latest.plan.hospitals, latest.plan.privacy.colluders)
    else:
        cards = missing_cards(home, sorted(home.identities()), PrivacyPlan().colluders)
    return {
        "format": 1,
        "healthy": not problems,
        "problems": problems,
        "running": is_running,
        "doing": status and _doing(status),
        "study": study,
        "studies": studies,
        "cards": cards.model_dump(),
        "hospitals": hospitals,
    }


def _doing(status: Status) -> str:
    if len(status.studies) > 1:
        return f"busy with {len(status.studies)} studies"
    return next((one.doing for one in status.studies.values()), "serving enrolment only")


def _of_study(study: Listed, status: Status | None, revoked: set[str]) -> dict[str, Any]:
    running = status.studies.get(study.folder) if status else None
    if study.is_finished:
        state = "finished"
    elif study.state == "withdrawn":
        state = "withdrawn"
    elif running:
        state = "under way"
    elif study.is_submitted and not study.problem:
        state = "submitted"
    else:
        state = "stopped"
    return {
        "name": study.plan.name,
        "digest": study.digest,
        "folder": study.folder,
        "finished": study.is_finished,
        "state": state,
        "doing": running and running.doing,
        "problem": study.problem,
        "hospitals": running.reasons if running else {},
        "without_model": [name for name in study.untold if study.state == "finished" and name not in revoked],
    }


def _of_the_server(control: Control, status: Status | None) -> Iterator[str]:
    frozen = control.frozen_seconds()
    if frozen:
        yield f"The server has shown no sign of life for {duration(frozen)}. Restart it."
    elif status:
        yield from (f"{name} has not answered for {duration(status.silent[name])}." for name in status.overdue)


def _of_a_study(
    study: Listed, shown: dict[str, Any], status: Status | None, is_running: bool, is_expected: bool
) -> Iterator[str]:
    name = study.plan.name
    is_one_of_several = status is not None and len(status.studies) > 1
    for hospital, reason in shown["hospitals"].items():
        if reason in _NEED_A_PERSON:
            yield f"{hospital}: {reason}" + f", in the study {name}" * is_one_of_several
    if study.problem and study.is_finished:
        yield f"The model of the study {name} cannot be handed over. {study.problem}"
    elif study.problem:
        yield f"The study {name} has stopped, until it is submitted again. {study.problem}"
    elif study.is_open and is_expected and not is_running:
        yield f"The study {name} is not finished, and the server is not running."


def standing_words(status: dict[str, Any], study: dict[str, Any]) -> dict[str, str]:
    """Return for each of a study's hospitals a sentence without its subject, such as "is not connected"."""
    words = dict.fromkeys(study["without_model"], "has no model yet, and gets it when it connects to a running server")
    for name, reason in study["hospitals"].items():
        seconds = status["hospitals"][name]["silent_seconds"]
        words[name] = _MEANINGS.get(reason, _FAILED)
        if seconds and reason == "ready":
            words[name] = f"has been working on an answer for {duration(seconds)}"
        elif seconds and reason == "no answer in time":
            words[name] = f"has not answered for {duration(seconds)}"
    return words


def study_words(status: dict[str, Any], study: dict[str, Any]) -> list[str]:
    """Return a line on a study's state, and one for each hospital that is not simply ready."""
    state = study["state"] + f": {study['doing']}" * bool(study["doing"])
    standing = standing_words(status, study)
    return [state, *(f"{name} {words}." for name, words in standing.items() if words != _MEANINGS["ready"])]


def studies_words(status: dict[str, Any], studies: Sequence[dict[str, Any]]) -> str:
    """Return a few lines on each of some studies."""
    paragraphs = []
    for study in studies:
        state, *awaited = study_words(status, study)
        lines = [f"Study {study['name']}, {state}", f"In {study['folder']}"]
        lines += [f"Digest {study['digest']}"] * bool(study["digest"])
        paragraphs.append("\n  ".join([*lines, *awaited, *filter(None, [study["problem"]])]))
    return "\n".join(paragraphs)


def status_words(home: ServerHome) -> str:
    """Return the status as a few lines and a table of hospitals. Of the studies that are over, it has the latest."""
    status = status_of(home)
    state = "starting" if status["running"] else "not running"
    if status["doing"]:
        state = f"running: {status['doing']}"
    current = [
        one
        for one in status["studies"]
        if one == status["study"]
        or one["state"] in ("under way", "submitted")
        or one["without_model"]
        or one["problem"]
    ]
    lines = [f"The server at {home.settings.address} is {state}.", *filter(None, [studies_words(status, current)])]
    rows = [
        (name, one["enrolment"], _connection_words(one), one["in_study"] or "")
        for name, one in status["hospitals"].items()
    ]
    if not rows:
        return "\n".join([*lines, "No hospital has been invited. Next: dopafed server invite NAME"])
    in_study = f"In {status['study']['name']}" if any(row[-1] for row in rows) else ""
    rows.insert(0, ("Hospital", "Enrolment", "Connection", in_study))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    notes = [*MissingCards(**status["cards"]).in_words(), *(f"Problem: {words}" for words in status["problems"])]
    return "\n".join([*lines, "", *table, *[""] * bool(notes), *notes])


def _connection_words(hospital: dict[str, Any]) -> str:
    if hospital["silent_seconds"]:
        return f"asked {duration(hospital['silent_seconds'])} ago"
    return "connected" if hospital["connected"] else "not connected"
