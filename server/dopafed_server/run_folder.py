"""Turning a plan into a job: as a new study, or as the one that its run folder already holds."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.progress import Progress
from dopafed_common.reports.folder import RESULT, STUDY, read_result, read_study
from dopafed_common.storage import sweep, write_whole
from dopafed_common.study.plan import DataPlan, Plan
from dopafed_common.study.terms import Study
from dopafed_server.job import Job
from dopafed_server.planning.checkpoint import checkpoint_of
from dopafed_server.planning.earlier import continued
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.own_images import OwnImages
from dopafed_server.planning.proposal import propose
from dopafed_server.rounds.journal_files import read_copies
from dopafed_server.student.outlook import outlook

log = logging.getLogger(__name__)

_PLAN = "plan.json"


class RunFolder:
    def __init__(self, folder: Path, plan: Plan, is_known: Callable[[str, str], bool]) -> None:
        """`is_known` says whether a hospital has had an identity key."""
        self._folder, plan = folder, continued(plan)
        self._public = OwnImages.public(plan)
        self._checkpoint = checkpoint_of(plan)
        self._plan = plan
        # Where the server's files lie may change between a stop and a resume.
        unplaced: dict[str, Any] = {"data": DataPlan(), "model": plan.model.model_copy(update={"checkpoint": None})}
        unplaced["training"] = plan.training.model_copy(update={"start_from": None})
        if plan.evaluation:
            unplaced["evaluation"] = plan.evaluation.model_copy(update={"validate_model": None})
        self._settings = plan.model_copy(update=unplaced)
        self._begun = self._study_so_far(is_known)
        # A new study is refused for a bad test set, and before the server listens. One that has begun goes on.
        self._images = self._public if self._begun else self._public.with_test(plan)

    def job(
        self,
        identities: Callable[[], Mapping[str, str]],
        machine: Machine,
        progress: Progress,
        round_timeout: float,
        *,
        test_source: str = "the server's test set",
        patients: int | None = None,
        superlink: bool = False,
    ) -> Job:
        """`identities` may wait until the hospitals have joined. `patients` serves only to warn."""
        plan, images, study = self._plan, self._images, self._begun
        model = study.terms.model if study else model_spec(plan, len(images.pool), machine)
        distillation = study.terms.distillation if study else images.distillation(plan, model)
        test_pin: str | None
        scores_a_model = plan.trains or bool(plan.validates)
        try:
            if study and not (self._folder / RESULT).exists():
                images = images.with_test(plan)
            test_pin = images.test_pin()
            inputs, distilling = images.inputs(model, distillation, scores_a_model, machine, progress)
        except (UserError, OSError) as error:
            if study is None:
                raise
            images, test_pin = self._public, None
            # If the fault was not the test set's, this raises it again.
            inputs, distilling = images.inputs(model, distillation, scores_a_model, machine, progress)
            log.warning("The test set cannot be read. %s", error)
        if study is None:
            study = propose(plan, identities(), model, images.pool_hash, distillation, superlink=superlink)
            if distillation and (warning := outlook(study.terms, patients).warning):
                log.warning(warning)
            write_whole(self._folder / _PLAN, self._settings.encoded())
            write_whole(self._folder / STUDY, study.document)
        log.info("Proposing the study %s, with digest %s", plan.name, study.digest)
        return Job(
            study,
            self._folder,
            inputs,
            images.test_labels,
            test_source,
            round_timeout,
            distilling,
            self._checkpoint,
            machine.device,
            test_pin,
            images.who,
            plan.stage_settings.evaluation,
        )

    def _digest_so_far(self) -> str | None:
        if (self._folder / RESULT).exists():
            return read_result(self._folder).digest
        saved, _ = read_copies(self._folder)
        return saved.notes.digest if saved else None

    def _study_so_far(self, is_known: Callable[[str, str], bool]) -> Study | None:
        folder = self._folder
        folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
        if names <= {_PLAN}:
            sweep(folder)
            return None
        digest = self._digest_so_far() if _PLAN in names else None
        if not (digest or names >= {_PLAN, STUDY}):
            raise UserError(f"{folder} already holds other files. Choose another --out.")
        study = read_study(folder, digest)
        study.terms.require_runnable()
        voting = self._public.voting_pool
        pinned = study.terms.validation and study.terms.validation.sha256
        first_weights = pinned or study.terms.start_from or getattr(study.terms.model, "checkpoint", None)
        if (
            Plan.checked((folder / _PLAN).read_bytes(), str(folder / _PLAN)) != self._settings
            or first_weights != (self._checkpoint and self._checkpoint.sha256)
            or study.terms.public_pool != self._public.pool_hash
            or (voting and study.terms.distillation and study.terms.distillation.pool != voting.pin)
            or not all(is_known(*hospital) for hospital in study.terms.hospitals.items())
        ):
            raise UserError(
                f"{folder} holds a study with other settings, files or hospitals. "
                "Restore them to resume it, or choose another --out for a new study."
            )
        sweep(folder)
        return study
