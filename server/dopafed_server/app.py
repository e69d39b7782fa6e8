"""The Flower ServerApp: run a study's rounds, save the model and the student, and hand them to every hospital."""

import logging

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from dopafed_common.errors import RunError
from dopafed_common.progress import ROUNDS, Progress
from dopafed_common.results.folder import MODEL, RESULT, STUDENT, read_products, read_result
from dopafed_common.results.result import Outcome
from dopafed_common.wire.messages import FINISH, Finish, pack
from dopafed_server.conclusion import conclude
from dopafed_server.job import Job
from dopafed_server.rounds.attendance import Attendance, Connected
from dopafed_server.rounds.journal import JOURNAL, Journal
from dopafed_server.rounds.private_sum import private_sum
from dopafed_server.stages.statistics import Statistics
from dopafed_server.stages.training import Training
from dopafed_server.stages.voting import Voting

log = logging.getLogger(__name__)

_LOSSES_THAT_PAUSE = 3
# Longer than a node's longest wait between attempts to connect.
_WAIT_AFTER_RESTART = 30.0


def server_app(job: Job, connected: Connected, progress: Progress) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        attendance = Attendance(grid, connected, job.study, job.distilling.pool if job.distilling else None)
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
    learners: dict[str, Statistics | Training | Voting] = {}
    training = voting = None
    if terms.trains:
        learners["statistics"] = statistics = Statistics(terms, terms.stage("statistics"), journal.state)
        training = Training(terms, terms.stage("training"), journal.state, statistics, job.inputs.pool)
        learners["training"] = training
    if terms.distillation:
        learners["voting"] = voting = Voting(terms, journal.state)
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
        learner = learners[stage.name]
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

    weights = training.final_weights() if training else None
    votes = voting.votes(journal.history) if voting else None
    conclude(job, journal.history, weights, votes, progress)
    (job.folder / JOURNAL).unlink()


def _hand_over(job: Job, grid: Grid, attendance: Attendance) -> None:
    result = read_result(job.folder)
    products = read_products(job.folder)
    model, student = products.get(MODEL, b""), products.get(STUDENT, b"")
    outcome = Outcome(history=result.history, test=result.test, student=result.student if student else None)
    finish = Finish(digest=job.study.digest, outcome=outcome, student_size=len(student) or None)
    content, nodes = pack(finish, model + student), attendance.nodes()
    replies = grid.send_and_receive([Message(content, node, FINISH) for node in nodes], timeout=job.round_timeout)
    served = {nodes[reply.metadata.src_node_id] for reply in replies if reply.has_content()}
    if missed := [name for name in job.study.terms.hospitals if name not in served]:
        log.warning("The model did not reach %s. `server run` with the same study offers it again.", ", ".join(missed))
