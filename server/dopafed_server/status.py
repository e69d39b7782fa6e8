"""`server status`."""

from pathlib import Path
from typing import Any

from dopafed_common.reports.folder import RESULT
from dopafed_common.study.plan import PrivacyPlan
from dopafed_common.wire.messages import Refusal
from dopafed_server.control import Control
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
    control = Control(home)
    status, last, standing = control.status(), control.last_run(), home.standing()
    connected, reasons = (status.connected, status.reasons) if status else ([], {})
    is_finished = last and (Path(last.folder) / RESULT).exists()
    is_running = control.is_running()
    problems = [f"{name}: {why}" for name, why in reasons.items() if why in _NEED_A_PERSON]
    if last and not is_finished and not is_running:
        problems.append(f"The study {last.plan.name} is not finished, and the server is not running.")
    return {
        "format": 1,
        "healthy": not problems,
        "problems": problems,
        "running": is_running,
        "doing": status and status.doing,
        "study": last
        and {"name": last.plan.name, "digest": last.digest, "folder": last.folder, "finished": is_finished},
        "cards": _cards(home, control).model_dump(),
        "hospitals": {
            name: {
                "enrolment": standing.get(name, "not invited"),
                "connected": name in connected,
                "in_study": reasons.get(name),
            }
            for name in sorted(standing.keys() | reasons.keys())
        },
    }


def status_words(home: ServerHome) -> str:
    control = Control(home)
    status, last = control.status(), control.last_run()
    if status:
        lines = [f"The server at {home.settings.address} is running: {status.doing}."]
    else:
        lines = [f"The server at {home.settings.address} is {'starting' if control.is_running() else 'not running'}."]
    if last:
        state = "finished" if (Path(last.folder) / RESULT).exists() else "not finished"
        lines += [f"Latest study: {last.plan.name}, {state}, in {last.folder}", f"Digest {last.digest}"]

    standing, connected, reasons = home.standing(), status.connected if status else [], status.reasons if status else {}
    rows = [
        (name, standing.get(name, "not invited"), "connected" if name in connected else "not connected", why)
        for name in sorted(standing.keys() | reasons.keys())
        for why in [reasons.get(name, "")]
    ]
    if not rows:
        return "\n".join([*lines, "No hospital has been invited. Next: dopafed server invite NAME"])
    rows.insert(0, ("Hospital", "Enrolment", "Connection", "In the study" if reasons else ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    cards = _cards(home, control).in_words()
    return "\n".join([*lines, "", *table, *[""] * bool(cards), *cards])


def _cards(home: ServerHome, control: Control) -> MissingCards:
    """Among the hospitals of an unfinished study, or else among all that have joined."""
    last = control.last_run()
    if last and last.plan.hospitals and not (Path(last.folder) / RESULT).exists():
        return missing_cards(home, last.plan.hospitals, last.plan.privacy.colluders)
    return missing_cards(home, sorted(home.identities()), PrivacyPlan().colluders)
