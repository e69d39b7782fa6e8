"""The table of what one example can be: an image, an exam or a volume. A study names one as `model.per`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from dopafed_common.data.decoding.picture import CtWindow
from dopafed_common.data.examples import Examples, HeaderOf, LabelledRow, as_exams, as_images
from dopafed_common.data.pieces import Files, Piece, one_picture, pictures_and_volumes, volumes
from dopafed_common.data.reading import Reading
from dopafed_common.data.rows import Layout
from dopafed_common.data.series import Series
from dopafed_common.data.views import View
from dopafed_common.errors import UserError
from dopafed_common.schema import one_of


@dataclass(frozen=True, kw_only=True)
class Per:
    name: str
    unit: Literal["image", "exam"]
    """What a study protects if there are no patient ids."""
    examples: Callable[[Sequence[LabelledRow], Layout, HeaderOf], Examples]
    """Makes the examples of some labelled rows."""
    pieces: Callable[[Files], list[Piece]]
    """The pictures and volumes in one record's files."""
    has_several_views: bool
    words: str
    """What a review says that a network is shown."""
    study_format: int
    image_size: int | None = None
    """This and the next two replace the defaults of a head on a backbone. bench/exams.py chose them."""
    clip: float | None = None
    layers: Literal["last", "mixed"] | None = None

    def for_scoring(self, reading: Reading) -> Reading:
        """Scoring protects nobody, so it needs ids only where exams may be numbered within each patient."""
        return reading if self.has_several_views else reading.without_patients()

    def views(self, files: Files, window: CtWindow | None, size: int) -> list[View]:
        return [view for piece in self.pieces(files) for view in piece.views(window, size)]


IMAGE = Per(
    name="image",
    unit="image",
    examples=as_images,
    pieces=one_picture,
    has_several_views=False,
    words="each image by itself",
    study_format=1,
)
EXAM = Per(
    name="exam",
    unit="exam",
    examples=as_exams,
    pieces=pictures_and_volumes,
    has_several_views=True,
    words="each exam's pictures and volumes together, with one label",
    study_format=5,
    clip=0.5,
    layers="mixed",
)
VOLUME = Per(
    name="volume",
    unit="exam",
    examples=as_exams,
    pieces=volumes,
    has_several_views=True,
    words="each exam's volumes together, seen along their three axes, with one label",
    study_format=5,
    image_size=112,
    clip=0.5,
    layers="last",
)
PER = {per.name: per for per in (IMAGE, EXAM, VOLUME)}
PerName = Annotated[str, one_of(PER)]


@dataclass(frozen=True)
class Scope:
    """What a study takes from a dataset."""

    per: Per | None = None
    """None leaves it to the data."""
    series: Series | None = None


ANY, IMAGES = Scope(), Scope(IMAGE)


def per_named(name: str | None) -> Per | None:
    if name is not None and name not in PER:
        raise UserError(f"--per should be one of {', '.join(PER)} (found {name!r}).")
    return PER.get(name or "")
