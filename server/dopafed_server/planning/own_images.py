"""The server's own images: a public pool without labels, and a labelled test set.

`OwnImages` lists and hashes them, and then reads them as the model's and the student's inputs. In a study that distils,
some of the public images form the `VotingPool`, which is sent to the hospitals.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.categories import Target
from dopafed_common.data.decoding.pixels import is_dicom
from dopafed_common.data.files import content_hash, is_in_archive, read_file
from dopafed_common.data.images import as_png, decode
from dopafed_common.data.instances import Files, spread
from dopafed_common.data.listing import read_pool, require_no_problems
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.records import Source, masks_of, place_of, values_of
from dopafed_common.data.sources import as_strip
from dopafed_common.display import Progress
from dopafed_common.errors import RunError, UserError
from dopafed_common.inputs.kinds import Pixels
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.pooling import NoPooling
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.description import UNKNOWN_DOMAIN, Domain
from dopafed_common.models.families import BAG_HEAD
from dopafed_common.models.spec import ModelSpec
from dopafed_common.stages.design import MIN_POOL, Distillation, PoolPin, pool_hash
from dopafed_common.study.plan import ModelPlan, Plan
from dopafed_common.tasks.exact_scoring import Subjects, subjects_of
from dopafed_server.planning.domain import MAX_EXAMPLES, Descriptors, acquisition_domain, descriptors_of
from dopafed_server.planning.proposal import require_complete
from dopafed_server.student.settings import distillation_terms

_PART = 8 * 2**20
_INSTANCES_SENT, _INSTANCES_SENT_OF_A_BAG = 32, 128
"""Of a public exam or slide, at most so many instances are taken evenly and sent to the hospitals."""
_MAX_PIXELS_SENT = 2**23


@dataclass(frozen=True)
class VotingPool:
    """The public images that teachers vote on.

    They are distinct files in the order of their hashes. So a cut at the end is a fair sample, and names play no part.
    """

    places: list[int]
    """The places of these files among all public images."""
    originals: list[str]
    """The hashes of the researcher's files."""
    paths: list[Path]
    """The files that are sent."""
    hashes: list[str]
    pin: PoolPin
    copies: TemporaryDirectory[str] | None
    """DICOM and an exam's instances go as PNG. Headers stay here, and hospitals run no other decoder on them."""

    @classmethod
    def chosen(
        cls, paths: Sequence[Source], hashes: Sequence[str], max_images: int, model: ModelPlan, regions: int = 0
    ) -> "VotingPool":
        """Choose up to `max_images` of the public images, and convert those that must go as PNG."""
        by_hash = dict(sorted({content: place for place, content in enumerate(hashes)}.items())[:max_images])
        if len(by_hash) < MIN_POOL:
            raise UserError(
                f"Distillation needs at least {MIN_POOL} different public images, and there are {len(by_hash)}. "
                "A hundred or more work better."
            )
        places = list(by_hash.values())
        sent, copies = {place: (place_of(paths[place]), hashes[place]) for place in places}, None
        for place, copy in in_parallel(_conversions(paths, sorted(places), model, regions)):
            copies = copies or TemporaryDirectory(prefix="dopafed-public-")
            sent[place] = Path(copies.name, f"{place}.png"), hashlib.sha256(copy).hexdigest()
            sent[place][0].write_bytes(copy)
        kept, sent_hashes = [sent[place][0] for place in places], [sent[place][1] for place in places]
        pin = PoolPin(images=len(kept), size=sum(path.stat().st_size for path in kept), sha256=pool_hash(sent_hashes))
        return cls(places, list(by_hash), kept, sent_hashes, pin, copies)

    def part(self, first: int) -> list[bytes]:
        """Return the next files from the place `first`, until they fill a message."""
        contents, size = [], 0
        for path, expected in itertools.islice(zip(self.paths, self.hashes, strict=True), first, None):
            contents.append(path.read_bytes())
            if hashlib.sha256(contents[-1]).hexdigest() != expected:
                raise RunError(f"{path} has changed since the study began. Restore it, and run the command again.")
            size += len(contents[-1])
            if size >= _PART:
                break
        return contents


def _conversions(
    sources: Sequence[Source], places: Sequence[int], model: ModelPlan, regions: int
) -> Iterator[tuple[int, Callable[[], tuple[int, bytes]]]]:
    def converted(place: int, content: bytes) -> tuple[int, bytes]:
        return place, as_png(decode(content, str(sources[place]), model.ct_window).pixels)

    def packed(place: int, images: list[NDArray[np.float32]]) -> tuple[int, bytes]:
        return place, as_strip(images)

    count = _INSTANCES_SENT
    if model.family is BAG_HEAD:
        count = min(max(_MAX_PIXELS_SENT // model.size**2, count), _INSTANCES_SENT_OF_A_BAG)
    per = model.example.with_cut(replace(model.example.cut, regions=regions))
    sent = Pixels(model.size, model.ct_window, per=per, pooling=NoPooling(count))
    for place in places:
        if model.example.unit == "exam":
            images = [one.pixels for one in sent.instances(Files(sources[place]))]
            yield sum(image.nbytes for image in images), partial(packed, place, images)
            continue
        path = place_of(sources[place])
        content = read_file(path)
        if is_dicom(content) or is_in_archive(path):
            yield len(content), partial(converted, place, content)


@dataclass(frozen=True)
class Inputs:
    """The server's own images, as one network takes them."""

    pool: NDArray[np.float32]
    test: NDArray[np.float32]
    descriptors: Descriptors = field(default_factory=Descriptors)
    domain: Domain = UNKNOWN_DOMAIN
    """What the study and the images' headers say. The descriptors give the rest."""


@dataclass(frozen=True)
class Distilling:
    """What the server needs to train a student."""

    pool: VotingPool
    inputs: Inputs
    """The student's inputs. Their pool is the images that are voted on."""
    voted: NDArray[np.float32]
    """The model's inputs for those images. Of a large example, they have only the instances that were sent."""


@dataclass(frozen=True)
class OwnImages:
    """The server's images as files, before any network has read them."""

    pool: list[Source]
    pool_hash: str | None
    voting_pool: VotingPool | None
    test: list[Source]
    test_labels: list[Target]
    who: Subjects = field(default_factory=Subjects)
    field_of_view: list[float] | None = None
    """The range that the study declares."""

    @classmethod
    def of(cls, plan: Plan) -> "OwnImages":
        """List the plan's public images and its test set."""
        return cls.public(plan).with_test(plan)

    @classmethod
    def public(cls, plan: Plan) -> "OwnImages":
        """List the plan's public images, without the test set."""
        require_complete(plan)
        if plan.distillation and not plan.data.public:
            raise UserError(
                "Distillation needs public images for the teachers to vote on, and the study has none. "
                'In the study file, name a folder of unlabelled images under [data]: public = "FOLDER"'
            )
        uses_pool = plan.distillation or (plan.model.family.has_backbone and plan.learns)
        pool = read_pool(Path(plan.data.public), plan.model.scope) if plan.data.public and uses_pool else []
        hashes = [content_hash(path) for path in pool]
        voting_pool = None
        if plan.distillation:
            voting_pool = VotingPool.chosen(pool, hashes, plan.distillation.images, plan.model, plan.regions)
        pin = pool_hash(sorted(hashes)) if pool else None
        return cls(pool, pin, voting_pool, [], [], field_of_view=plan.field_of_view)

    def with_test(self, plan: Plan) -> "OwnImages":
        """Return these images together with the plan's test set, if it has a use for one."""
        if plan.data.test is None or plan.only_surveys:
            return self
        (classes, _), reading = require_complete(plan), plan.model.example.for_scoring(plan.data.test_reading)
        task, scope = plan.task, plan.model.scope
        listing = require_no_problems(task.labels.list_examples(Path(plan.data.test), reading, classes, scope))
        records = listing.split("test")
        if not records:
            raise UserError(f"data.test: {listing.source} has no images in the split 'test'.")
        test, labels = [record.path for record in records], task.labels.targets(records, classes, listing.source)
        by = plan.evaluation.by if plan.evaluation else None
        who = subjects_of(task, listing, records, plan.data.test_reading, classes, scope, by, plan.columns)
        return replace(self, test=test, test_labels=labels, who=who)

    def test_pin(self) -> str:
        """Return a hash of the test images and their labels, in which names and order play no part."""
        lines = [
            f"{content_hash(path)} {label}{''.join(sorted(content_hash(Path(mask.path)) for mask in masks_of(path)))}"
            f"{values_of(path) or ''}\n"
            for path, label in zip(self.test, self.test_labels, strict=True)
        ]
        return hashlib.sha256("".join(sorted(lines)).encode()).hexdigest()

    def distillation(self, plan: Plan, model: ModelSpec) -> Distillation | None:
        """Return the terms of the plan's distillation on these images, or None if it does not distil."""
        return distillation_terms(plan, model, self.voting_pool.pin) if self.voting_pool else None

    def inputs(
        self, model: ModelSpec, distillation: Distillation | None, trains: bool, machine: Machine, progress: Progress
    ) -> tuple[Inputs, Distilling | None]:
        """Read the images as the model takes them, and as the student does if there is one."""
        distilling, domain = None, acquisition_domain(model, self.field_of_view, self.pool + self.test)
        if distillation and self.voting_pool:  # First, since a backbone's tokens bring its features with them.
            voted, kind = self.voting_pool.paths, distillation.student.input
            inputs = InputReader(kind, machine).read([*voted, *self.test], progress=progress)
            public, tested = inputs[: len(voted)], inputs[len(voted) :]
            descriptors = Descriptors(descriptors_of(kind, public), descriptors_of(kind, tested))
            for_model = InputReader(model.input, machine).read(voted, progress=progress)
            distilling = Distilling(self.voting_pool, Inputs(public, tested, descriptors, domain), for_model)
        test, kind = self.test if trains else [], model.fixed_input
        found = read_inputs(model, self.pool, test, machine, progress)
        tested = found.test
        if kind != model.input:  # A backbone that is tuned takes pixels, and its domain is of the frozen one.
            tested = InputReader(kind, machine).read([test[place] for place in spread(len(test), MAX_EXAMPLES)])
        descriptors = Descriptors(descriptors_of(kind, found.pool), descriptors_of(kind, tested))
        return replace(found, descriptors=descriptors, domain=domain), distilling


def read_inputs(
    model: ModelSpec, pool: list[Source], test: list[Source], machine: Machine, progress: Progress
) -> Inputs:
    """Read the public images in the model's fixed form, and the test images in the form that it answers for."""
    if model.fixed_input != model.scored_input:
        public = InputReader(model.fixed_input, machine).read(pool, progress=progress)
        return Inputs(public, InputReader(model.scored_input, machine).read(test, progress=progress))
    inputs = InputReader(model.input, machine).read(pool + test, progress=progress)
    return Inputs(inputs[: len(pool)], inputs[len(pool) :])
