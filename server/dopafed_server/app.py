"""The Flower ServerApp: run a study's rounds, save the model and the student, and hand them to every hospital.

Each round takes its query from the stage's aggregator, is recorded in the journal, and goes to the hospitals that are
ready. A lost round is spent and not repeated. A run that starts again goes on where its journal ends, and one that is
finished only offers its model again.
"""

import logging

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from dopafed_common.display import ROUNDS, Progress
from dopafed_common.errors import RunError
from dopafed_common.reports.folder import RESULT
from dopafed_server.control import LiveRun
from dopafed_server.hand_over import HandOver
from dopafed_server.rounds.attendance import Attendance
from dopafed_server.rounds.journal import Journal
from dopafed_server.rounds.private_sum import SpentBefore, private_sum
from dopafed_server.rounds.requests import Requests
from dopafed_server.run_folder import Job
from dopafed_server.stages.aggregation import Aggregation, Aggregator

log = logging.getLogger(__name__)

_LOSSES_THAT_PAUSE = 3
_PAUSE = 10.0
# Longer than a node's longest wait between attempts to connect.
_WAIT_AFTER_RESTART = 30.0
_TEST_SET_WARNINGS = {
    "changed": "The test set is not the one that the study began with. The model will be scored on it, and say so.",
    "missing": "The study goes on without its test set. Score the model later with `dopafed evaluate`.",
}


def server_app(job: Job, requests: Requests, progress: Progress, live: LiveRun) -> ServerApp:
    """Return the app that takes a job to its end, on the Flower Grid that `requests` sends to."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        attendance = Attendance(requests, job.study, job.distilling.pool if job.distilling else None, job.limits, live)
        live.reasons = attendance.reasons
        is_restart = (job.folder / RESULT).exists() or live.finish.is_set()
        if (job.folder / RESULT).exists():
            log.info("This study is finished. Offering its model to the hospitals again.")
        else:
            journal = Journal(job.folder, job.study)
            journal.start(job.test_pin)
            problem = job.test_set_problem(journal.test_pin)
            if problem:
                log.warning(_TEST_SET_WARNINGS[problem])
            aggregation = Aggregation(job, journal, progress)
            _run_rounds(attendance, aggregation, live)
            live.require_wanted()
            live.doing = "finishing"
            aggregation.conclude()
            journal.remove()
        live.doing, live.reasons = "handing over the model", dict
        live.on_result()
        hand_over = HandOver.of_result(job.folder, requests, live.on_told)
        attendance.wait_for_connections(_WAIT_AFTER_RESTART if is_restart else 0)
        missed = hand_over.to_connected(list(job.study.terms.hospitals), job.limits.round_timeout)
        if missed:
            log.warning("The model did not reach %s. It is offered again when the server runs.", ", ".join(missed))

    return app


def _run_rounds(attendance: Attendance, aggregation: Aggregation, live: LiveRun) -> None:
    job, journal, progress = aggregation.job, aggregation.journal, aggregation.progress
    study = job.study
    rounds, planned = list(journal.rounds_left()), sum(stage.rounds for stage in study.terms.stages)
    # A new study waits for everyone, or the first few to approve would use up its rounds.
    if rounds:
        live.doing = "waiting for every hospital"
        attendance.wait_for_everyone(_WAIT_AFTER_RESTART if journal.history else None)
    losses = 0  # In a row.
    unexplained = 0  # The losses in a row in which every hospital answered.
    is_behind = False
    for spent, (stage, number) in enumerate(rounds, planned - len(rounds)):
        if unexplained == _LOSSES_THAT_PAUSE:
            raise RunError(
                f"The study is paused after {unexplained} rounds in a row whose masks did not cancel or whose sum "
                "was too large, so that the fault cannot use up the rest. Fix the cause, then run the same command "
                "again."
            )
        if losses == _LOSSES_THAT_PAUSE:  # The hospitals that failed are left out, so the run can go on by itself.
            log.warning("Pausing for %g seconds after %d lost rounds in a row.", _PAUSE, losses)
            live.doing, losses = "paused after lost rounds", 0
            live.finish.wait(_PAUSE)
        if live.finish.is_set():
            break
        progress(ROUNDS, spent, planned)
        aggregator: Aggregator = aggregation.aggregators[stage.name]
        query = aggregator.query()
        live.doing = f"round {number:,} of {stage.rounds:,} of {stage.name}"
        if number == 1:
            attendance.begin_stage()
        ready = attendance.wait_for_quorum()
        if ready is None:
            break
        journal.begin(stage, number, [key.hospital for key in ready.values()])
        try:
            found, failed = private_sum(attendance, study, stage, number, query, ready, aggregator.max_patients)
        except SpentBefore:
            if not is_behind:
                log.warning("The journal is older than the hospitals' ledgers. The rounds that it lacks are skipped.")
            is_behind = True
            journal.skip(stage, number)
            continue
        attendance.settle(ready, failed)
        if found is None:
            journal.lose([key.hospital for node, key in ready.items() if node not in failed])
            losses += 1
            if not failed:
                unexplained += 1
        else:
            losses, unexplained = 0, 0
            aggregator.absorb(number, found.total, found.noise_factor)
            journal.complete(found.noise_factor)
    else:
        progress(ROUNDS, planned, planned)
    journal.save()
