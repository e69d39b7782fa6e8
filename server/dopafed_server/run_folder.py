"""Turning a plan into a job: as a new study, or as the one that its run folder already holds.

A new study's plan and terms are written to the folder before it is proposed. A later run in that folder resumes the
stored study, since the hospitals approved its digest, and is refused if its settings, files or hospitals differ.
"""

import hashlib
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dopafed_common.data.categories import Target
from dopafed_common.data.records import Source
from dopafed_common.display import Progress
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.reports.folder import RESULT, STUDY, read_result, read_study
from dopafed_common.reports.result import TestSetProblem
from dopafed_common.storage import sweep, write_whole
from dopafed_common.study.plan import DataPlan, Plan
from dopafed_common.study.terms import Study
from dopafed_common.tasks.exact_scoring import Subjects
from dopafed_common.tasks.scores import Levels
from dopafed_server.planning.earlier import Checkpoint, checkpoint_of, continued
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.own_images import Distilling, Inputs, OwnImages
from dopafed_server.planning.proposal import propose
from dopafed_server.rounds.delays import Limits
from dopafed_server.rounds.journal import read_copies
from dopafed_server.student.settings import outlook

log = logging.getLogger(__name__)

NO_TEST_SET = hashlib.sha256().hexdigest()
TEST_SOURCE = "the server's test set"
_PLAN = "plan.json"
BUILDING = threading.RLock()
"""A study holds this while it may build a network. Torch's seed is global, and so is what transformers patches."""


@dataclass(frozen=True)
class Job:
    """All that the ServerApp is given."""

    study: Study
    folder: Path
    inputs: Inputs
    test_labels: list[Target]
    test_source: str
    limits: Limits
    distilling: Distilling | None = None
    checkpoint: Checkpoint | None = None
    device: str = "cpu"
    test_pin: str | None = NO_TEST_SET
    """The hash of the test images with their labels. None if they could not be read."""
    who: Subjects = field(default_factory=Subjects)
    asked: Levels = field(default_factory=Levels)
    """The levels at which the test set is read. They come from the plan, since a study may have no evaluation."""
    test_examples: Sequence[Source] = ()
    """The files behind the test inputs, for the report's figures."""

    def test_set_problem(self, first_pin: str | None) -> TestSetProblem:
        """Say what has become of the test set that the study began with, or return None if it is the same."""
        if self.test_pin is not None and self.test_pin == first_pin:
            return None
        return "changed" if self.test_labels else "missing"


class RunFolder:
    """A plan together with the folder that it runs in."""

    def __init__(self, folder: Path, plan: Plan, is_known: Callable[[str, str], bool]) -> None:
        """Check the plan against the folder. `is_known` says whether a hospital has had an identity key."""
        self._folder = folder
        self._plan = plan = continued(plan)
        self._public = OwnImages.public(plan)
        self._checkpoint = checkpoint_of(plan)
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
        limits: Limits,
        *,
        test_source: str = TEST_SOURCE,
        patients: int | None = None,
        superlink: bool = False,
    ) -> Job:
        """Read the server's images, and return the job, with a new study if the folder has none.

        `identities` may wait until the hospitals have joined. `patients` serves only to warn.
        """
        plan, images, study = self._plan, self._images, self._begun
        scores_a_model = plan.trains or bool(plan.validates)
        test_pin: str | None
        with BUILDING:
            model = study.terms.model if study else model_spec(plan, len(images.pool), machine)
            distillation = study.terms.distillation if study else images.distillation(plan, model)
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
            hospitals = identities()
            with BUILDING:
                study = propose(plan, hospitals, model, images.pool_hash, distillation, superlink=superlink)
                warning = distillation and outlook(study.terms, patients).warning
            if warning:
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
            limits,
            distilling,
            self._checkpoint,
            machine.device,
            test_pin,
            images.who,
            plan.stage_settings.evaluation,
            images.test,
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
        if self._plan.regions and not study.terms.model.regions:  # It began when the mean was the default.
            self._public = OwnImages.public(self._plan.changed({"model.pooling": "mean"}))
        voting = self._public.voting_pool
        pinned = study.terms.validation and study.terms.validation.sha256
        first_weights = pinned or study.terms.start_from or study.terms.model.checkpoint_hash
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
