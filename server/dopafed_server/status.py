"""`server status`: what the server is doing, and how each hospital stands."""

from typing import Any

from dopafed_common.study.plan import PrivacyPlan
from dopafed_common.wire.messages import Refusal
from dopafed_server.control import Control, Status
from dopafed_server.enrolment.cards import MissingCards, missing_cards
from dopafed_server.enrolment.home import ServerHome

_NEED_A_PERSON = {"failed too often"} | {
    refusal.words
    for refusal in (
        Refusal.DECLINED,
        Refusal.OVER_THE_CAP,
        Refusal.CLOSED,
        Refusal.LOCAL_FAULT,
        Refusal.NOT_LISTED,
        Refusal.MALFORMED,
    )
}


def status_of(home: ServerHome) -> dict[str, Any]:
    """Return the status as `--json` prints it."""
    control = Control(home)
    status, last = control.status(), control.last_run()
    reasons = status.reasons if status else {}
    is_running = control.is_running()
    problems = [f"{name}: {why}" for name, why in reasons.items() if why in _NEED_A_PERSON]
    study = None
    if last:
        study = {"name": last.plan.name, "digest": last.digest, "folder": last.folder, "finished": last.is_finished}
        if not (last.is_finished or is_running):
            problems.append(f"The study {last.plan.name} is not finished, and the server is not running.")
    return {
        "format": 1,
        "healthy": not problems,
        "problems": problems,
        "running": is_running,
        "doing": status and status.doing,
        "study": study,
        "cards": _cards(home, control).model_dump(),
        "hospitals": _hospitals(home, status),
    }


def _hospitals(home: ServerHome, status: Status | None) -> dict[str, dict[str, Any]]:
    enrolments = home.standing()
    connected, reasons = (status.connected, status.reasons) if status else ([], {})
    return {
        name: {
            "enrolment": enrolments.get(name, "not invited"),
            "connected": name in connected,
            "in_study": reasons.get(name),
        }
        for name in sorted(enrolments.keys() | reasons.keys())
    }


def status_words(home: ServerHome) -> str:
    """Return the status as a few lines and a table of hospitals."""
    control = Control(home)
    status, last = control.status(), control.last_run()
    if status:
        lines = [f"The server at {home.settings.address} is running: {status.doing}."]
    else:
        lines = [f"The server at {home.settings.address} is {'starting' if control.is_running() else 'not running'}."]
    if last:
        state = "finished" if last.is_finished else "not finished"
        lines += [f"Latest study: {last.plan.name}, {state}, in {last.folder}", f"Digest {last.digest}"]

    hospitals = _hospitals(home, status)
    rows = [
        (name, one["enrolment"], "connected" if one["connected"] else "not connected", one["in_study"] or "")
        for name, one in hospitals.items()
    ]
    if not rows:
        return "\n".join([*lines, "No hospital has been invited. Next: dopafed server invite NAME"])
    rows.insert(0, ("Hospital", "Enrolment", "Connection", "In the study" if status and status.reasons else ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    cards = _cards(home, control).in_words()
    if cards:
        table += ["", *cards]
    return "\n".join([*lines, "", *table])


def _cards(home: ServerHome, control: Control) -> MissingCards:
    """Return the missing cards among the hospitals of an unfinished study, or else among all that have joined."""
    last = control.last_run()
    if last and last.plan.hospitals and not last.is_finished:
        return missing_cards(home, last.plan.hospitals, last.plan.privacy.colluders)
    return missing_cards(home, sorted(home.identities()), PrivacyPlan().colluders)
