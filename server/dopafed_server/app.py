"""The Flower ServerApp: run a study's rounds, save the model, and hand it to every hospital."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp
from numpy.typing import NDArray

from dopafed_common.errors import RunError
from dopafed_common.models.classifier import Classifier
from dopafed_common.progress import ROUNDS, Progress
from dopafed_common.results.folder import MODEL, RESULT, read_result, write_run
from dopafed_common.results.result import Outcome, result_of
from dopafed_common.study.frozen import Study
from dopafed_common.wire.messages import FINISH, Finish, pack
from dopafed_server.rounds.attendance import Attendance, Connected
from dopafed_server.rounds.journal import JOURNAL, Journal
from dopafed_server.rounds.private_sum import private_sum
from dopafed_server.scoring import score
from dopafed_server.stages.statistics import Statistics
from dopafed_server.stages.training import Training

log = logging.getLogger(__name__)

_LOSSES_THAT_PAUSE = 3
# Longer than a node's longest wait between attempts to connect.
_WAIT_AFTER_RESTART = 30.0


@dataclass(frozen=True)
class Job:
    study: Study
    folder: Path
    pool: NDArray[np.float32]
    test_inputs: NDArray[np.float32]
    test_labels: list[int]
    test_source: str
    round_timeout: float


def server_app(job: Job, connected: Connected, progress: Progress) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        attendance = Attendance(grid, connected, job.study)
        if (job.folder / RESULT).exists():
            log.info("This study is finished. Offering its model to the hospitals again.")
            attendance.wait_for_connections(_WAIT_AFTER_RESTART)
        else:
            _run(job, grid, attendance, progress)
        _hand_over(job, grid, attendance)

    return app


def _run(job: Job, grid: Grid, attendance: Attendance, progress: Progress) -> None:
    study, terms = job.study, job.study.terms
    journal = Journal(job.folder, study)
    statistics = Statistics(terms, terms.stages[0], journal.state)
    training = Training(terms, terms.stages[1], journal.state, statistics, job.pool)
    rounds, planned = list(journal.rounds_left()), sum(stage.rounds for stage in terms.stages)

    # A new study waits for everyone, or the first few to approve would use up its rounds.
    if rounds:
        attendance.wait_for(len(terms.hospitals), _WAIT_AFTER_RESTART if journal.history else None)
    losses = 0
    for spent, (stage, number) in enumerate(rounds, planned - len(rounds)):
        if losses == _LOSSES_THAT_PAUSE:
            raise RunError(
                f"The study is paused after {losses} lost rounds in a row, so that a fault cannot use up the rest. "
                "Mend the cause, then run the same command again."
            )
        progress(ROUNDS, spent, planned)
        learner = statistics if stage.name == "statistics" else training
        query = learner.query()
        ready = attendance.wait_for(terms.privacy.min_hospitals)
        journal.begin(stage, number, [key.hospital for key in ready.values()])
        total, failed = private_sum(grid, study, stage, number, query, ready, job.round_timeout)
        for node, reason in failed.items():
            attendance.leave_out(node, reason)
        losses = losses + 1 if total is None else 0
        if total is not None:
            learner.absorb(number, total)
            journal.complete()
    journal.save()
    progress(ROUNDS, planned, planned)

    model = Classifier(terms.model, terms.classes, training.final_weights())
    scores = None
    if job.test_labels:
        scores = score(model.classify(job.test_inputs), job.test_labels, terms.classes, job.test_source)
    write_run(job.folder, study, model.encoded(), result_of(study, Outcome(history=journal.history, test=scores)))
    (job.folder / JOURNAL).unlink()


def _hand_over(job: Job, grid: Grid, attendance: Attendance) -> None:
    result = read_result(job.folder)
    finish = Finish(digest=job.study.digest, outcome=Outcome(history=result.history, test=result.test))
    content, nodes = pack(finish, (job.folder / MODEL).read_bytes()), attendance.nodes()
    replies = grid.send_and_receive([Message(content, node, FINISH) for node in nodes], timeout=job.round_timeout)
    served = {nodes[reply.metadata.src_node_id] for reply in replies if reply.has_content()}
    if missed := [name for name in job.study.terms.hospitals if name not in served]:
        log.warning("The model did not reach %s. `server run` with the same study offers it again.", ", ".join(missed))
