"""What a simulation's processes are given, and the folder in which they work."""

import itertools
import logging
import socket
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import Field

from dopafed.simulation.operator import hand_out_cards
from dopafed.simulation.shares import Partition, by_chance, by_column, column_headers, write_share
from dopafed_client.boundary.entries import IdsAccepted
from dopafed_common.data.files import content_hash
from dopafed_common.data.groups import columns_of
from dopafed_common.data.identity import Doubt, doubts_about, images_in_common, refusal
from dopafed_common.data.inspection import Inspected, inspect_files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import Listing, sound, survey, warn_of_guesses
from dopafed_common.data.masks.finding import naming_masks
from dopafed_common.data.per import IMAGE, PER, Scope, per_named
from dopafed_common.data.reading import AS_FOUND, Reading
from dopafed_common.data.records import Record
from dopafed_common.data.rows import Row
from dopafed_common.data.sources import files_of
from dopafed_common.data.splits import with_splits
from dopafed_common.errors import UserError
from dopafed_common.schema import Document, Text
from dopafed_common.stages.settings import DistillationPlan, EvaluationPlan, SurveyPlan
from dopafed_common.storage import private_folder, write_whole
from dopafed_common.study.file import read_plan
from dopafed_common.study.plan import MAX_HOSPITALS, Plan, unit_problem
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.planning.earlier import continued

log = logging.getLogger(__name__)

WORKSPACE = "simulation"
SERVER = "the server"  # No hospital's name has a space.
SETUP = "setup.json"
SHARE = "share.csv"
SERVER_RUN = "run"
_HOSPITALS = 10


class Setup(Document):
    plan: Plan
    hospitals: list[str]
    cache: str
    device: str
    test_source: str
    patients: int
    """Or images, if they are the unit."""
    accept_ids: Text | None = None
    adapt: bool = False
    test_owners: dict[str, str] = Field(default={})
    reading: Reading = AS_FOUND
    """Of the hospitals' shares."""


@dataclass(frozen=True)
class SharedData:
    plan: Plan
    listing: Listing
    shares: dict[str, list[Record]]
    series_aliases: dict[str, str] = field(default_factory=dict)

    @property
    def test_owners(self) -> dict[str, str]:
        """By its first file, each test example's hospital, if a column makes the hospitals."""
        names = {records[0].extra: name for name, records in self.shares.items() if records and records[0].extra}
        return {str(files_of(r.path)[0]): names[r.extra] for r in self.listing.split("test") if r.extra in names}


def share_out(
    data: Path,
    study: Path | None,
    count: int | None,
    partition: str,
    changes: Mapping[str, Any],
    distill: bool = False,
    reading: Reading = AS_FOUND,
    *,
    refuse_doubts: bool = False,
    surveyed: Sequence[str] | None = None,
) -> SharedData:
    """Complete the plan from the data, which a simulation may read, and share the data out.

    What the identity check finds is a warning, or with `refuse_doubts` an error.
    """
    method = Partition.parse(partition)
    plan = read_plan(study) if study else Plan(name="simulation")
    names = plan.hospitals
    distillation = plan.distillation or (DistillationPlan() if distill else None)
    is_evaluated = changes.get("evaluation.by") or changes.get("evaluation.validate")
    # Otherwise the server has a test set, which costs nothing.
    evaluation = plan.evaluation or (EvaluationPlan() if is_evaluated else EvaluationPlan(share=0.0))
    survey_plan = plan.survey or (None if surveyed is None else SurveyPlan())
    stages = {"distillation": distillation, "evaluation": evaluation, "survey": survey_plan}
    plan = continued(plan.model_copy(update={"hospitals": None, **stages}).changed(changes))
    by = plan.stage_settings.evaluation.by
    asked = list(dict.fromkeys([*plan.columns, *(surveyed or ()), *([by] if by else [])]))
    reading = reading.offering(asked)
    if count is not None and not 1 <= count <= MAX_HOSPITALS:
        raise UserError(f"hospitals should be from {plan.privacy.quorum} to {MAX_HOSPITALS} (found {count}).")

    is_said = plan.classes or plan.task.spelling or changes.get("multi_label") is not None
    scope = Scope(per_named(plan.model.per), plan.model.series)
    if is_said:
        listing = sound(plan.task.survey(data, reading, plan.classes, scope, method.column))
    else:
        with naming_masks(data, reading, scope):
            listing = sound(survey(data, reading, extra_column=method.column, scope=scope))
    if listing.unused_ids and refuse_doubts:
        raise refusal(listing.unused_ids, listing.source)
    warn_of_guesses(listing)
    per = PER[listing.per]
    plan = plan.changed({"multi_label": listing.multi_label, "model.per": None if per is IMAGE else per.name})
    problem = unit_problem(plan.unit, per)
    if problem:
        raise UserError(problem)
    if listing.has_patients and len(listing.records) > 1 == len({record.patient for record in listing.records}):
        raise UserError(
            f"All images of {listing.source} have one patient id, so they cannot be shared out. If an export replaced "
            "the ids, give the real ones in a column, or protect single images with --patient-column none."
        )
    if plan.training.start_from and not listing.has_splits:
        log.warning("The data has no splits. Use the earlier run's seed, or its model has trained on the test images.")
    if plan.learns:
        listing = with_splits(listing, plan.training.seed, plan.model.ct_window)
    elif not listing.has_splits:
        listing = listing.with_own_splits([replace(record, split="train") for record in listing.records])
    listing.require_training_images()
    training = listing.split("train")
    if plan.distillation and not plan.data.public and not listing.split("public"):
        raise UserError(
            f"Distillation needs public images for the teachers to vote on, and {listing.source} has none. Give some "
            "images the split 'public', or name a folder of unlabelled images as data.public in a study file."
        )
    unit = plan.privacy.unit or ("patient" if listing.has_patients else per.unit)
    if unit == "patient" and not listing.has_patients:
        raise UserError(
            f"The unit is the patient, but {listing.source} has no patient ids. Add a 'patient' column, "
            f"or protect single {per.unit}s with --unit {per.unit}."
        )
    doubts = _doubts(listing) if unit == "patient" else []
    if doubts:
        if refuse_doubts:
            raise refusal(doubts, listing.source, f" Or protect single {per.unit}s, with --unit {per.unit}.")
        log.warning("The stated ε holds only if each id is one person, and %s (1 of %d).", doubts[0].words, len(doubts))
    if plan.ordered and not plan.classes:
        raise UserError("ordered needs the classes in their order. List them in the study file.")
    labelled = training + listing.split("test")
    found, declared = plan.task.read_from(labelled, listing, reading), plan.model_dump()
    plan = plan.changed({key: value for key, value in found.items() if not declared.get(key)})
    if found.get("range") and not declared.get("range"):
        log.warning("The range %g to %g is read from the data, which ε does not cover. See --range.", *found["range"])
    undeclared = [name for name in asked if name not in plan.columns]
    if undeclared:
        log.warning("The groups of %s are read from the data, which ε does not cover.", ", ".join(undeclared))
        plan = plan.changed({"columns": plan.columns | columns_of(training, undeclared)})
    plan.task.targets(labelled, plan.classes or [], listing.source)

    if method.column:
        by_value = by_column(training, method.column, unit)
        if count not in (None, len(by_value)):
            raise UserError(f"The column {method.column!r} makes {len(by_value)} hospitals. Leave out --hospitals.")
        shares = list(by_value.values())
    else:
        shares = by_chance(training, count or len(names or ()) or _HOSPITALS, method.concentration, plan.training.seed)
    if names is None or len(names) != len(shares):
        names = [f"hospital-{number:02}" for number in range(1, len(shares) + 1)]
    plan = plan.changed({"hospitals": names, "privacy.unit": unit})
    return SharedData(plan, listing, dict(zip(names, shares, strict=True)), reading.series_aliases)


def _doubts(listing: Listing) -> list[Doubt]:
    """Each hospital checks its own share's images, but a file that two patients have may go to two hospitals."""
    by_size: dict[int, list[Row]] = defaultdict(list)
    for row in listing.identified:
        with suppress(OSError):
            by_size[row.path.stat().st_size].append(row)
    by_content: dict[str, list[Row]] = defaultdict(list)
    for row in (row for rows in by_size.values() if len(rows) > 1 for row in rows):
        with suppress(ImageError):
            by_content[content_hash(row.path)].append(row)
    copies = [row for rows in by_content.values() if len(rows) > 1 for row in rows]
    images = [
        (found.pixels, str(row.patient), row.path)
        for row, found in zip(copies, inspect_files([row.path for row in copies]), strict=True)
        if isinstance(found, Inspected) and not found.is_blank
    ]
    return [*doubts_about(listing.identified, listing.header), *images_in_common(images)]


def checked_reason(accept_ids: str | None) -> str | None:
    """Refuse a reason now that each hospital's ledger would refuse later."""
    if accept_ids is None:
        return None
    return IdsAccepted.checked({"dataset": "share", "doubts": {}, "reason": accept_ids.strip()}, "--accept-ids").reason


def make_room(out: Path) -> None:
    """Refuse a folder that holds anything but unfinished simulations, and keep the last of those under a new name."""
    if any(not path.name.startswith((".", WORKSPACE)) for path in out.iterdir()):
        raise UserError(f"{out} is not empty. Choose another --out.")
    if (out / WORKSPACE).exists():
        names = (out / f"{WORKSPACE}-unfinished-{number}" for number in itertools.count(1))
        kept = (out / WORKSPACE).rename(next(name for name in names if not name.exists()))
        log.info("Starting afresh. The unfinished run is kept in %s", kept)


def hospital_home(workspace: Path, name: str) -> Path:
    return workspace / "hospitals" / name


def lay_out(
    workspace: Path,
    shared: SharedData,
    cache: Path,
    device: str,
    test_source: str,
    accept_ids: str | None = None,
    adapt: bool = False,
) -> Setup:
    """Do what the researcher would before `server run`, and give each hospital its invitation, share and cards."""
    listing = shared.listing
    server = ServerHome.create(private_folder(workspace), f"127.0.0.1:{free_port()}", None)
    for name, records in shared.shares.items():
        home = private_folder(hospital_home(workspace, name))
        server.invite(name, home)
        write_share(home / SHARE, records, listing.has_patients, shared.plan)
    hand_out_cards([hospital_home(workspace, name) for name in shared.shares])
    own: dict[str, Any] = {}
    aliased = Reading(series_aliases=shared.series_aliases, columns=column_headers(shared.plan))
    for split in ("public", "test"):
        records = listing.split(split)
        if records and getattr(shared.plan.data, split) is None:
            own[f"data.{split}"] = str(
                write_share(
                    server.folder / f"{split}.csv", records, listing.has_patients and split == "test", shared.plan
                )
            )
            own |= {"data.test_reading": aliased} if split == "test" else {}
    training = listing.split("train")
    setup = Setup(
        plan=shared.plan.changed(own),
        hospitals=list(shared.shares),
        cache=str(cache),
        device=device,
        test_source=test_source,
        patients=len({record.patient for record in training} if shared.plan.privacy.unit == "patient" else training),
        accept_ids=accept_ids,
        adapt=adapt,
        reading=aliased if shared.plan.unit == "patient" else aliased.without_patients(),
        test_owners=shared.test_owners if adapt else {},
    )
    write_whole(workspace / SETUP, setup.encoded())
    return setup


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
