"""`server status`: what the server is doing, and how each hospital stands."""

from typing import Any

from dopafed_common.study.plan import PrivacyPlan
from dopafed_common.wire.messages import Refusal
from dopafed_server.control import Control
from dopafed_server.enrolment.cards import MissingCards, missing_cards
from dopafed_server.enrolment.home import ServerHome

_FINAL = Refusal.DECLINED, Refusal.OVER_THE_CAP, Refusal.CLOSED
_FAULTS = Refusal.LOCAL_FAULT, Refusal.NOT_LISTED, Refusal.MALFORMED
_NEED_A_PERSON = {"failed too often", *(refusal.words for refusal in (*_FINAL, *_FAULTS))}


def status_of(home: ServerHome) -> dict[str, Any]:
    """Return the status as `--json` prints it."""
    control = Control(home)
    status, last = control.status(), control.last_run()
    connected, reasons = (status.connected, status.reasons) if status else ([], {})
    is_running = control.is_running()
    problems = [f"{name}: {why}" for name, why in reasons.items() if why in _NEED_A_PERSON]
    study = None
    if last:
        study = {"name": last.plan.name, "digest": last.digest, "folder": last.folder, "finished": last.is_finished}
        if not (last.is_finished or is_running):
            problems.append(f"The study {last.plan.name} is not finished, and the server is not running.")
    enrolments = home.standing()
    hospitals = {
        name: {
            "enrolment": enrolments.get(name, "not invited"),
            "connected": name in connected,
            "in_study": reasons.get(name),
        }
        for name in sorted(enrolments.keys() | reasons.keys())
    }
    if last and last.plan.hospitals and not last.is_finished:
        cards = missing_cards(home, last.plan.hospitals, last.plan.privacy.colluders)
    else:
        cards = missing_cards(home, sorted(home.identities()), PrivacyPlan().colluders)
    return {
        "format": 1,
        "healthy": not problems,
        "problems": problems,
        "running": is_running,
        "doing": status and status.doing,
        "study": study,
        "cards": cards.model_dump(),
        "hospitals": hospitals,
    }


def status_words(home: ServerHome) -> str:
    """Return the status as a few lines and a table of hospitals."""
    status = status_of(home)
    state = "starting" if status["running"] else "not running"
    if status["doing"]:
        state = f"running: {status['doing']}"
    lines, study = [f"The server at {home.settings.address} is {state}."], status["study"]
    if study:
        state = "finished" if study["finished"] else "not finished"
        lines += [f"Latest study: {study['name']}, {state}, in {study['folder']}", f"Digest {study['digest']}"]
    rows = [
        (name, one["enrolment"], "connected" if one["connected"] else "not connected", one["in_study"] or "")
        for name, one in status["hospitals"].items()
    ]
    if not rows:
        return "\n".join([*lines, "No hospital has been invited. Next: dopafed server invite NAME"])
    rows.insert(0, ("Hospital", "Enrolment", "Connection", "In the study" if any(row[-1] for row in rows) else ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    cards = MissingCards(**status["cards"]).in_words()
    if cards:
        table += ["", *cards]
    return "\n".join([*lines, "", *table])
