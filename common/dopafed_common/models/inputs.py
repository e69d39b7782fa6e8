"""From image files to what a network takes: a backbone's features, or pixels."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.images import ImageError, decode, read_file, resized
from dopafed_common.models.backbone import Backbone
from dopafed_common.models.backbone_files import BackboneFiles, pinned_backbone
from dopafed_common.models.cache import FeatureCache
from dopafed_common.models.spec import HeadSpec, ModelSpec
from dopafed_common.progress import EMBEDDING, READING, Progress, silent


@dataclass(frozen=True)
class Machine:
    """Settings that belong to one machine and change only its speed, so they are no part of a study."""

    cache: Path | None = None
    device: str = "cpu"


def input_shape(spec: ModelSpec) -> tuple[int, ...]:
    return (spec.features,) if isinstance(spec, HeadSpec) else (3, spec.image_size, spec.image_size)


def feature_count(files: BackboneFiles, image_size: int, machine: Machine) -> int:
    """How many features the backbone gives. The first time, finding out also shows that it works at this size."""
    with _cache(machine, files.pin.sha256, image_size) as cache:
        if cache is None or (blank := cache.get("blank")) is None:
            pixels = np.zeros((3, image_size, image_size), dtype=np.float32)
            blank = Backbone(files, image_size, machine.device).embed([pixels])[0]
            if cache:
                cache.put({"blank": blank})
    return len(blank)


def _cache(machine: Machine, backbone_hash: str, image_size: int) -> closing[FeatureCache] | nullcontext[None]:
    return closing(FeatureCache(machine.cache, backbone_hash, image_size)) if machine.cache else nullcontext()


class InputReader:
    def __init__(self, spec: ModelSpec, machine: Machine) -> None:
        self._spec = spec
        self._machine = machine
        self._files = pinned_backbone(spec.backbone) if isinstance(spec, HeadSpec) else None

    def read(
        self,
        paths: Sequence[Path],
        *,
        hashes: Sequence[str] | None = None,
        skip: Callable[[int, ImageError], None] | None = None,
        progress: Progress = silent,
    ) -> NDArray[np.float32]:
        """One input for each path.

        A file that cannot be read, or whose content is not what `hashes` says, raises ImageError. With `skip`, its
        index goes there instead and its input is zero.
        """
        size = self._spec.image_size
        inputs = np.zeros((len(paths), *input_shape(self._spec)), dtype=np.float32)
        job = EMBEDDING if self._files else READING
        with _cache(self._machine, self._files.pin.sha256, size) if self._files else nullcontext() as cache:
            waiting: list[tuple[int, str, NDArray[np.float32]]] = []
            for index, path in enumerate(paths):
                progress(job, index - len(waiting), len(paths))
                try:
                    content = read_file(path)
                    content_hash = hashlib.sha256(content).hexdigest()
                    if hashes is not None and content_hash != hashes[index]:
                        raise ImageError(f"{path} has changed since the study was approved.")
                    if not self._files:
                        inputs[index] = resized(decode(content, str(path)), size)
                    elif cache and (known := cache.get(content_hash)) is not None:
                        inputs[index] = known
                    else:
                        waiting.append((index, content_hash, resized(decode(content, str(path)), size)))
                except ImageError as error:
                    if skip is None:
                        raise
                    skip(index, error)
                if waiting and (len(waiting) == self._backbone.batch_size or index == len(paths) - 1):
                    indices, contents, pixels = zip(*waiting, strict=True)
                    inputs[list(indices)] = features = self._backbone.embed(list(pixels))
                    if cache:
                        cache.put(dict(zip(contents, features, strict=True)))
                    waiting.clear()
        progress(job, len(paths), len(paths))
        return inputs

    @cached_property
    def _backbone(self) -> Backbone:
        assert self._files is not None
        return Backbone(self._files, self._spec.image_size, self._machine.device)
