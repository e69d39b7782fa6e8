"""`server run`: serve enrolment, and take one study from its proposal, or from where it stopped, to its end."""

import logging
import time
from pathlib import Path
from typing import NoReturn

from flwr.app import Context, RecordDict

from dopafed_common.errors import UserError
from dopafed_common.models.inputs import Machine
from dopafed_common.progress import Progress
from dopafed_common.results.folder import STUDY, read_result
from dopafed_common.results.result import Result
from dopafed_common.storage import sole_use, write_whole
from dopafed_common.study.frozen import Study
from dopafed_common.study.plan import DataPlan, Plan
from dopafed_common.wire.flower import SERVER_NODE
from dopafed_server.app import server_app
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.job import Job
from dopafed_server.own_images import OwnImages
from dopafed_server.proposal import freeze, model_spec, require_complete
from dopafed_server.student.outlook import outlook
from dopafed_server.transport.endpoint import listening

log = logging.getLogger(__name__)

ROUND_TIMEOUT = 300.0
_PLAN = "plan.json"


def serve_enrolment(home: ServerHome) -> NoReturn:
    with listening(home):
        log.info("Serving enrolment only. Stop with Ctrl-C.")
        while True:
            time.sleep(3600)


def run_study(
    home: ServerHome,
    plan: Plan,
    folder: Path,
    machine: Machine,
    progress: Progress,
    *,
    round_timeout: float = ROUND_TIMEOUT,
    test_source: str = "the server's test set",
    patients: int | None = None,
) -> Result:
    """`patients` is how many there are over all hospitals, which only a simulation knows. It serves only to warn."""
    _, hospitals = require_complete(plan)
    images = OwnImages.of(plan)
    # Where the server's images lie may change between a stop and a resume.
    plan = plan.model_copy(update={"data": DataPlan()})
    with sole_use(home.folder / "running.lock", f"A server is already running in {home.folder.parent}."):
        study = _begun(folder, plan, images, home)
        with listening(home) as grid:
            model = study.terms.model if study else model_spec(plan, len(images.pool), machine)
            distillation = study.terms.distillation if study else images.distillation(plan, model)
            inputs, distilling = images.inputs(model, distillation, plan.trains, machine, progress)
            if study is None:
                study = freeze(plan, _wait_to_join(home, hospitals), model, images.pool_hash, distillation)
                if distillation and (warning := outlook(study.terms, patients).warning):
                    log.warning(warning)
                write_whole(folder / _PLAN, plan.encoded())
                write_whole(folder / STUDY, study.document)
            log.info("Proposing the study %s, with digest %s", plan.name, study.digest)
            job = Job(study, folder, inputs, images.test_labels, test_source, round_timeout, distilling)
            context = Context(grid.run.run_id, SERVER_NODE, node_config={}, state=RecordDict(), run_config={})
            server_app(job, grid.connected, progress)(grid, context)
    return read_result(folder)


def _begun(folder: Path, plan: Plan, images: OwnImages, home: ServerHome) -> Study | None:
    """The study that this plan has already become in `folder`, if any."""
    folder.mkdir(parents=True, exist_ok=True)
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    if names <= {_PLAN}:
        return None
    if not names >= {_PLAN, STUDY}:
        raise UserError(f"{folder} already holds other files. Choose another --out.")
    study = Study.read((folder / STUDY).read_bytes(), str(folder / STUDY))
    if (
        Plan.checked((folder / _PLAN).read_bytes(), str(folder / _PLAN)) != plan
        or study.terms.public_pool != images.pool_hash
        or not study.terms.hospitals.items() <= home.identities().items()
    ):
        raise UserError(
            f"{folder} holds a study with other settings, public images or hospitals. "
            "Restore them to resume it, or choose another --out for a new study."
        )
    return study


def _wait_to_join(home: ServerHome, hospitals: list[str]) -> dict[str, str]:
    reported = None
    while missing := [name for name in hospitals if name not in home.identities()]:
        if missing != reported:
            log.info("Waiting for %s to join, with a file from `dopafed server invite NAME`.", ", ".join(missing))
        reported = missing
        time.sleep(0.1)
    return home.identities()
