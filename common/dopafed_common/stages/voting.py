"""The part of a frozen study that says how teachers vote and how the student learns."""

import hashlib
import math
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.models.spec import PixelsSpec, StudentSpec
from dopafed_common.schema import Document, Hex32
from dopafed_common.study import plan


class PoolPin(Document):
    """The public images that are voted on, in the order of their content hashes."""

    images: plan.PoolSize
    size: Annotated[int, Field(ge=1)]
    """In bytes, all together."""
    sha256: Hex32


class HeadTeachers(Document):
    """Ridge regressions on the model's features."""

    kind: Literal["head"] = "head"
    count: plan.TeacherCount
    """In each hospital."""


class NetworkTeachers(Document):
    kind: Literal["network"] = "network"
    count: plan.TeacherCount
    spec: PixelsSpec
    epochs: plan.Epochs


class StudentTraining(Document):
    """How the server turns noisy totals into a student. None of it bears on privacy."""

    labels: plan.Labels
    smoothing: bool
    threshold: plan.Threshold | None
    model_weight: plan.ModelWeight
    epochs: plan.Epochs


class Distillation(Document):
    pool: PoolPin
    teachers: Annotated[HeadTeachers | NetworkTeachers, Field(discriminator="kind")]
    components: Annotated[int, Field(ge=1, le=4096)]
    """The most principal components of the pool that heads see, and that smooth the totals."""
    student: StudentSpec
    lessons: StudentTraining


def pool_hash(content_hashes: Iterable[str]) -> str:
    return hashlib.sha256("".join(content_hashes).encode()).hexdigest()


def vote_bound(images: int) -> float:
    """How far one teacher can move the totals: as far as changing its vote on every image."""
    return math.sqrt(2 * images)
