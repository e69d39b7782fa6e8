"""Finding a hospital's own images among the server's public ones.

Both sides are decoded and compared as thumbnails. No network runs, so the backbone, its precision and the device play
no part. A hash of the pixels would not do, because a server rounds DICOM images and an exam's instances to a PNG's
levels before it sends them.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

from dopafed_client.boundary.file_list import FileList
from dopafed_common.data.instances import Files, spread
from dopafed_common.data.limits import ImageError
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.records import Source
from dopafed_common.display import Progress, silent
from dopafed_common.inputs.reader import Input

log = logging.getLogger(__name__)

_COMPARING = "Comparing with the public images"
_THUMBNAIL_SIZE = 16
# Rounding to 8 bits moves a pixel by at most half of this, and bicubic resizing less than doubles that.
_TOLERANCE = 1 / 255
# This bounds the memory that a server's exams can take.
_MAX_PUBLIC_INSTANCES = 3

_Thumbnails = list[NDArray[np.float32]]


def own_images_check(public: Sequence[Path], kind: Input, progress: Progress) -> Callable[[FileList], None]:
    """Read the public examples, and return a function that warns if one shows an instance of an approved one.

    Nothing else changes, since a refusal would tell the server that the patient is here. Every file is decoded,
    whatever is found. `kind` is the model's input, at whose size and CT window the server made its instances.
    """
    rows = []
    for thumbnails in _read_thumbnails(public, kind, silent):
        rows += [thumbnails[place] for place in spread(len(thumbnails), _MAX_PUBLIC_INSTANCES)]
    return partial(_report_own_images, KDTree(_as_matrix(rows)), kind, progress)


def _report_own_images(public: KDTree, kind: Input, progress: Progress, files: FileList) -> None:
    copied, examples = [], _read_thumbnails([file.source for file in files.files], kind, progress)
    for file, thumbnails in zip(files.files, examples, strict=True):
        distances, _ = public.query(_as_matrix(thumbnails), p=np.inf, distance_upper_bound=_TOLERANCE)
        if np.isfinite(distances).any():
            copied.append(file.path)
    if copied:
        log.warning(
            "The server's public images include %d of this hospital's own, such as %s. The guarantee does not cover "
            "the server's copies. The server is not told, and this hospital votes as usual.",
            len(copied),
            copied[0],
        )


def _read_thumbnails(sources: Sequence[Source], kind: Input, progress: Progress) -> Iterator[_Thumbnails]:
    """Yield each example's thumbnails, in order."""
    jobs = ((0, partial(_thumbnails_of, source, kind)) for source in sources)
    for done, thumbnails in enumerate(in_parallel(jobs, kind.per.threads), 1):
        progress(_COMPARING, done, len(sources))
        yield thumbnails


def _thumbnails_of(source: Source, kind: Input) -> _Thumbnails:
    """Return a grey thumbnail of each instance that is not blank, or none if the example cannot be read."""
    thumbnails = []
    try:
        for part in kind.per.instance_sources(Files(source)):
            for instance in part.instances(kind.ct_window, kind.image_size):
                grey = Image.fromarray(instance.pixels.mean(axis=0))
                thumbnails.append(np.asarray(grey.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BOX)))
    except ImageError:  # The operator hears of it when the study reads the example.
        return []
    return [thumbnail for thumbnail in thumbnails if np.ptp(thumbnail) > _TOLERANCE]


def _as_matrix(thumbnails: _Thumbnails) -> NDArray[np.float32]:
    return np.reshape(thumbnails, (len(thumbnails), _THUMBNAIL_SIZE**2))
