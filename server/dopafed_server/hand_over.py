"""Giving every connected hospital the finished model, the student and the outcome."""

import logging

from flwr.app import Message
from flwr.serverapp import Grid

from dopafed_common.errors import UserError
from dopafed_common.reports.folder import MODEL, STUDENT, VOTES, read_classifiers, read_products, read_result
from dopafed_common.reports.result import Outcome
from dopafed_common.wire.messages import FINISH, Finish, pack
from dopafed_server.job import Job
from dopafed_server.rounds.attendance import Attendance

log = logging.getLogger(__name__)


def hand_over(job: Job, grid: Grid, attendance: Attendance, patience: float) -> None:
    """`patience` is how many seconds the hospitals get to connect."""
    result, classifiers = read_result(job.folder), read_classifiers(job.folder)
    try:
        read_products(job.folder, [VOTES])
    except UserError as error:
        log.warning("%s The student does not need it.", error)
    model, student = classifiers.get(MODEL, b""), classifiers.get(STUDENT, b"")
    outcome = Outcome(
        history=result.history,
        test=result.test,
        evaluation=result.evaluation,
        student=result.student if student else None,
        test_set=result.test_set,
        survey=result.survey,
        versions=result.versions,
    )
    attendance.wait_for_connections(patience)
    nodes = attendance.nodes()
    content = pack(Finish(digest=job.study.digest, outcome=outcome, student_size=len(student) or None), model + student)
    replies = grid.send_and_receive([Message(content, node, FINISH) for node in nodes], timeout=job.round_timeout)
    served = {nodes[reply.metadata.src_node_id] for reply in replies if reply.has_content()}
    missed = [name for name in job.study.terms.hospitals if name not in served]
    if missed:
        log.warning("The model did not reach %s. `server run` with the same study offers it again.", ", ".join(missed))
