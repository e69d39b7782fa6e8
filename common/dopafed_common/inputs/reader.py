"""From an example's files to what a network takes.

Every example takes one path. Its type cuts it into instances. The `Input` makes an array of each instance, which is its
pixels or what a backbone makes of them, and the input's pooling joins those arrays. Any input columns come last.
The `InputReader` does this for a list of examples, with one machine's backbone and cache.

Each instance is decoded and embedded alone, and a pooling sees one example. So an example's input is the same, to the
last bit, whatever else is read. A slide's tiles are never held together. An input also says how much work and room a
dataset of a given size takes, by which a node paces itself before it has seen a patient.
"""

import itertools
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.channels import RGB
from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.example_types import IMAGE, Bounds, ExampleType
from dopafed_common.data.input_columns import Covariate
from dopafed_common.data.instances import Files, Instance, InstanceSource, spread
from dopafed_common.data.limits import ImageError, result_of
from dopafed_common.data.parallel import THREADS, in_parallel
from dopafed_common.data.records import Source, values_of
from dopafed_common.display import EMBEDDING, READING, Progress, silent
from dopafed_common.errors import BackboneError
from dopafed_common.inputs.cache import FeatureCache, owner_tag
from dopafed_common.inputs.covariates import encoded
from dopafed_common.inputs.instance_list import Instances, UsedSources
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.pooling import MeanPooling, Pooling
from dopafed_common.storage import private_folder

if TYPE_CHECKING:
    from torch import Tensor, nn

    from dopafed_common.inputs.backbones.runtimes import Runtime
    from dopafed_common.inputs.embedder import Embedder
    from dopafed_common.inputs.summaries import Summary

MAX_IN_MEMORY = 2**29
"""In bytes. More than this of pixels or tokens goes to a file."""
FLOAT_BYTES = 4
BACKBONE_FAILS = "The backbone fails on"
_BYTES_A_VALUE = 40
_TOO_LARGE_TO_READ_AHEAD = 2**40
_MIN_FOR_EACH_THREAD = 2
"""A source with fewer instances than this for each thread is quicker with all threads on one instance at a time."""

Floats = NDArray[np.float32]
Results = Generator[Any, None, None]
"""For each example in turn, its input or the ImageError that says why it has none."""


class Footprint(NamedTuple):
    """The bytes that a dataset's inputs take while a hospital holds them."""

    memory: int
    disk: int
    working: int = 0
    """The further memory that the largest example takes while it is read or used."""


@dataclass(frozen=True)
class Encoder:
    """It makes an array of one instance: its pixels, or their embedding by way of the cache."""

    embedder: "Embedder | None"
    cache: FeatureCache | None = None
    private: bool = False
    """Whether a cache entry belongs to one path. Two patients' copies of an image must not share an entry, since it may
    be from another device or library, which rounds differently."""

    @property
    def at_once(self) -> int:
        """Return how many threads may encode side by side, or 0 if only the reader's own may encode."""
        return self.embedder.runtime.at_once if self.embedder else 0

    def keys(self, source: InstanceSource, window: CtWindow | None) -> list[str]:
        """Return the key of each of a source's instances."""
        owner = f" {owner_tag(source.paths[0])}" if self.private else ""
        return [key + owner for key in source.keys(window)]

    def cached(self, key: str) -> Floats | None:
        """Return an instance's flattened embedding, if the cache has it."""
        if self.embedder is None or self.cache is None:
            return None
        return self.embedder.cached(key, self.cache)

    def encode(self, pixels: Floats, key: str, example: Source, side_by_side: bool = False) -> Floats:
        """Return the array for an instance of `example`, and cache it.

        The server chose the backbone, and must not learn that a certain image is here by making it fail on that image.
        So a failure raises ImageError, like any other problem of one record.
        """
        if self.embedder is None:
            return pixels
        try:
            return self.embedder.embed(pixels, key, self.cache, side_by_side)
        except BackboneError as error:
            raise ImageError(f"{BACKBONE_FAILS} {example}: {error}") from None


class _Loaded(NamedTuple):
    """The used instances of one instance source."""

    number: int
    """The index of their example."""
    arrays: Iterable[Floats] | ImageError
    """Going through them does the encoding, and for a large source the decoding too. It may raise ImageError."""


@dataclass(frozen=True)
class Input(ABC):
    """What a network takes of an example, whose instances are decoded in `ct_window` and resized to `image_size`.

    A new input gives its `shape` and its `summary_words`, and one on a backbone its `embedder` and its `layer` too. The
    other methods suit any input that is pooled.
    """

    image_size: int
    ct_window: CtWindow | None
    per: ExampleType = field(default=IMAGE, kw_only=True)
    pooling: Pooling = field(default=MeanPooling(), kw_only=True)
    has_one_size: ClassVar[bool] = True
    """Whether every example's input is no larger than `example_shape`, however large the example is."""

    # What it makes of an instance.

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the array that it makes of one instance."""

    def embedder(self, machine: Machine, quick: bool) -> "Embedder | None":
        """Return what turns an instance's pixels into that array, or None if it needs no backbone.

        `quick` allows fewer digits. It is not for images that are scored, since a score is of the model as it is used.
        """
        return None

    def layer(self, machine: Machine) -> "nn.Module":
        """Return the first layer of an exported model, which does the embedder's work for a batch."""
        from torch import nn

        return nn.Identity()

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Return the shape of an instance's pixels."""
        return len(RGB), self.image_size, self.image_size

    @property
    def example_shape(self) -> tuple[int, ...]:
        """Return the shape of one example's input."""
        *others, last = self.pooling.pooled_shape(self.shape)
        return *others, last + len(self.covariates)

    # How the input columns join it.

    @property
    def covariates(self) -> tuple[Covariate, ...]:
        return self.per.cut.covariates

    def with_covariates(self, pooled: Any, values: Sequence[float | None]) -> Any:
        """Return one example's input, from what has been made of its images and from its values in the columns."""
        if not self.covariates:
            return pooled
        shares = encoded(self.covariates, values)
        return np.concatenate([pooled, np.broadcast_to(shares, (*pooled.shape[:-1], len(shares)))], axis=-1)

    def without_covariates(self, inputs: Any) -> Any:
        """Return what the images give of one input, or of several."""
        return inputs[..., : -len(self.covariates)] if self.covariates else inputs

    # How it reads examples.

    def instances(self, files: Files) -> Instances:
        """Return those of an example's instances that the pooling takes."""
        return Instances(*self._used_sources(files), self.ct_window, self.image_size)

    def export_images(self, files: Files) -> Floats:
        """Return what an exported model takes of one example: images × channels × size × size."""
        return self.pooling.before_export([instance.pixels for instance in self.instances(files)])

    def read_each(self, examples: Iterable[Files], encoder: Encoder) -> Results:
        """Yield one result for each example. Other threads decode small images, and encode if the runtime allows."""
        jobs = (job for index, files in enumerate(examples) for job in self._jobs(index, files, encoder))
        for _, parts in itertools.groupby(
            in_parallel(jobs, max(THREADS, encoder.at_once)), lambda loaded: loaded.number
        ):
            yield result_of(self._pooled, parts)

    def _used_sources(self, files: Files) -> tuple[UsedSources, int]:
        """Return the sources that the pooling takes instances of, and how many instances it leaves out."""
        sources = self.per.instance_sources(files)
        if not sources:
            raise ImageError("An example has no images.")
        files.require_unchanged()
        *starts, total = itertools.accumulate((source.count for source in sources), initial=0)
        kept = set(spread(total, self.pooling.max_instances))
        found = []
        for source, start in zip(sources, starts, strict=True):
            used = [number for number in range(source.count) if start + number in kept]
            if used:
                found.append((source, used))
        return found, total - len(kept)

    def _jobs(self, index: int, files: Files, encoder: Encoder) -> Iterator[tuple[int, Callable[[], _Loaded]]]:
        """Yield at least one job for an example, each with the bytes that it holds."""
        found = result_of(self._used_sources, files)
        if isinstance(found, ImageError):
            yield 0, partial(_Loaded, index, found)
            return
        sources, _ = found
        image_bytes = FLOAT_BYTES * math.prod(self.image_shape)

        def decode(source: InstanceSource, used: list[int], keys: list[str]) -> _Loaded:
            decoded = result_of(list[Instance], source.stream(self.ct_window, self.image_size, used))
            if isinstance(decoded, ImageError):
                return _Loaded(index, decoded)
            pairs = zip(decoded, keys, strict=True)
            # An approval reads so many examples at a time, and its window counts on their filling the threads.
            side_by_side = self.per.max_at_once >= encoder.at_once
            arrays = (encoder.encode(one.pixels, key, files.source, side_by_side) for one, key in pairs)
            return _Loaded(index, result_of(list[Floats], arrays) if encoder.at_once else arrays)

        def stream(source: InstanceSource, used: list[int], keys: list[str]) -> Iterator[Floats]:
            cached = list(map(encoder.cached, keys))
            missing = [number for number, array in zip(used, cached, strict=True) if array is None]
            decoded = source.stream(self.ct_window, self.image_size, missing)
            side_by_side = 0 < _MIN_FOR_EACH_THREAD * encoder.at_once <= len(used)
            keys = [key for key, array in zip(keys, cached, strict=True) if array is None]
            jobs = (
                (image_bytes, partial(encoder.encode, next(decoded).pixels, key, files.source, side_by_side))
                for key in keys
            )
            with closing(in_parallel(jobs, encoder.at_once if side_by_side else 1)) as encoded:
                yield from (next(encoded) if array is None else array for array in cached)

        for source, used in sources:
            all_keys = encoder.keys(source, self.ct_window)
            keys = [all_keys[number] for number in used]
            if source.is_large:
                yield _TOO_LARGE_TO_READ_AHEAD, partial(_Loaded, index, stream(source, used, keys))
                continue
            cached = [array for array in map(encoder.cached, keys) if array is not None]
            if len(cached) == len(keys):
                yield 0, partial(_Loaded, index, cached)
            else:  # Such a job holds first the file and then the resized image.
                yield max(source.size, image_bytes), partial(decode, source, used, keys)

    def _pooled(self, parts: Iterable[_Loaded]) -> Floats | ImageError:
        held = bytearray()  # Thousands of small arrays would each pin a part of the heap.
        try:
            for _, arrays in parts:
                if isinstance(arrays, ImageError):
                    return arrays
                for array in arrays:
                    held += array.tobytes()
            return self.pooling.pool(list(np.frombuffer(held, np.float32).reshape(-1, *self.shape)))
        except MemoryError:
            return ImageError("An example's instances do not fit in the memory that is free.")

    # How a hospital holds the inputs.

    def allocate(self, count: int, folder: Path | None) -> Any:
        """Return zeros for `count` examples. Many go to a nameless file in `folder`, which ends with the process."""
        shape = (count, *self.example_shape)
        example_bytes = FLOAT_BYTES * math.prod(self.example_shape)
        if folder is None or len(self.example_shape) == 1 or count * example_bytes <= MAX_IN_MEMORY:
            return np.zeros(shape, np.float32)
        with tempfile.TemporaryFile(dir=private_folder(folder)) as file:
            for _ in range(count):  # The zeros are written out, so that a full disk is an error here and not a crash.
                file.write(bytes(example_bytes))
            file.flush()
            return np.memmap(file, np.float32, "r+", shape=shape)

    def held(self, inputs: Any) -> Any:
        """Return what a reader has read, in the form in which a hospital holds it."""
        import torch

        return torch.from_numpy(inputs)

    def erase(self, held: Any, index: int) -> None:
        """Overwrite one example's input, which may lie in a file."""
        held[index] = 0

    def batches(self, inputs: Any, size: int) -> Iterable["Tensor"]:
        """Return what a reader has read in batches of at most `size` examples, as a network takes them."""
        import torch

        return torch.from_numpy(inputs).split(size)

    # What a dataset may cost. None of this sees a patient.

    @property
    def metered(self) -> "Input":
        """Return this input as a stage reads it: with bounds that count no example as more work than a blank."""
        return self

    def max_instances(self, bounds: Bounds) -> int:
        """Return the most instances that it makes of a whole dataset."""
        return bounds.instances

    def max_embeddings(self, bounds: Bounds) -> int:
        """Return the most instances of a whole dataset that go through a backbone."""
        return 0

    def decoding_cost(self, threads: int) -> int:
        """Return how many times longer it may take to decode a dataset than the catalogue took on so many threads."""
        # The catalogue has resampled no channel, and each further one may cost two decodings of the first.
        for_channels = max(1, 2 * len(self.per.cut.channels) - 1)
        return math.ceil(threads / self.per.threads * for_channels * self.per.decoding_effort)

    def footprint(self, bounds: Bounds) -> Footprint:
        """Return the most room that a whole dataset's inputs take."""
        size = FLOAT_BYTES * math.prod(self.example_shape) * bounds.examples
        listed = self._bytes_of_values(bounds)
        if len(self.example_shape) == 1:  # Vectors stay in memory, and a head keeps what its fixed layers make of them.
            return Footprint(memory=2 * size + listed, disk=0)
        if size <= MAX_IN_MEMORY:
            return Footprint(memory=size + listed, disk=0)
        return Footprint(memory=MAX_IN_MEMORY + listed, disk=size)

    def _bytes_of_values(self, bounds: Bounds) -> int:
        """Return the memory that the columns take in the list of approved files."""
        return _BYTES_A_VALUE * len(self.covariates) * bounds.examples

    def bytes_on_disk(self, held: Any) -> int:
        """Return how much of the footprint's disk these inputs take."""
        return self.footprint(Bounds(len(held), 0, 0)).disk

    def max_rehearsals(self, bounds: Bounds) -> int:
        """Return how often a whole dataset takes the work that `rehearse` does."""
        return bounds.examples

    def blank_image(self) -> Floats:
        """Return the pixels of a made-up instance."""
        return np.random.default_rng().random(self.image_shape, np.float32)

    def blanks(self, count: int) -> Any:
        """Return made-up inputs as a hospital holds them. They all share one example's memory."""
        blank = self.with_covariates(self.pooling.pool([np.random.default_rng().random(self.shape, np.float32)]), ())
        return self.held(blank).expand(count, *blank.shape)

    def rehearse(self) -> None:
        """Do on blank input whatever long work an example takes besides that of its instances."""
        encoded(self.covariates, [0.0] * len(self.covariates))

    # How others describe an input without training.

    def mean_features(self, inputs: Floats) -> Floats:
        """Return, for one input or several, the vector whose mean a head projects out. It is at most √2 long."""
        return self.without_covariates(inputs)

    def appearance(self, example: Any) -> NDArray[Any]:
        """Return a vector by whose direction one example's input is compared with those that a model learned from."""
        return self.mean_features(example)

    def profile(self, example: Any) -> NDArray[Any]:
        """Return a vector, at most 1 long, from whose sum over all patients a model chooses its features."""
        return np.zeros(0)

    def summary(self) -> "Summary":
        """Return the layer that makes one vector of an input, for a hospital's own head."""
        from dopafed_common.inputs.summaries import Summary

        return Summary(self.shape[-1])

    @property
    @abstractmethod
    def summary_words(self) -> str:
        """Return what that head is fitted on, in words."""


class InputReader:
    """It reads one kind of input, with one machine's backbone and cache."""

    def __init__(self, kind: Input, machine: Machine, *, quick: bool = False) -> None:
        self.kind = kind
        self._folder = machine.cache
        self.embedder = kind.embedder(machine, quick)

    @property
    def embeds(self) -> bool:
        return self.embedder is not None

    @property
    def runtime(self) -> "Runtime":
        """Return how its backbone is run. Ask only a reader that embeds."""
        assert self.embedder is not None
        return self.embedder.runtime

    def read(
        self,
        sources: Sequence[Source | str],
        *,
        hashes: Sequence[str] | None = None,
        private: bool = False,
        skip: Callable[[int, ImageError], None] | None = None,
        progress: Progress = silent,
    ) -> Any:
        """Return the examples' inputs, which have the shape examples × `example_shape` if they have one size.

        An example that cannot be read, or whose content is not what `hashes` says, raises ImageError. With `skip`, its
        index goes there instead and its input is zero. With `private`, a cache entry belongs to one path.
        """

        def files_at(index: int) -> Files:
            source = sources[index]
            sha256 = None if hashes is None else hashes[index]
            return Files(Path(source) if isinstance(source, str) else source, sha256=sha256)

        count = len(sources)
        inputs = self.kind.allocate(count, self._folder)
        job = EMBEDDING if self.embeds else READING
        with self.open_cache() as cache:
            encoder = Encoder(self.embedder, cache, private)
            with closing(self.kind.read_each(map(files_at, range(count)), encoder)) as results:
                for index in range(count):
                    progress(job, index, count)
                    found = next(results)
                    if not isinstance(found, ImageError):
                        inputs[index] = self.kind.with_covariates(found, values_of(sources[index]))
                    elif skip:
                        skip(index, found)
                    else:
                        raise found
        progress(job, count, count)
        return inputs

    def read_one(self, files: Files) -> Any:
        """Return one example's input, and cache nothing of it. This raises ImageError if it cannot be read."""
        (found,) = self.kind.read_each([files], Encoder(self.embedder))
        if isinstance(found, ImageError):
            raise found
        return self.kind.with_covariates(found, values_of(files.source))

    def encode(self, images: Sequence[Floats]) -> Floats:
        """Return the array for each of some instances' pixels, and cache nothing of them."""
        if self.embedder is None:
            return np.stack(images)
        return np.stack([self.embedder.embed(pixels, "", None) for pixels in images])

    def encode_side_by_side(self, images: Sequence[Floats]) -> list[Floats]:
        """Do the same with a thread for each image, as for the many instances of a dataset."""
        assert self.embedder is not None
        embed = partial(self.embedder.embed, cache=None, side_by_side=True)
        with ThreadPoolExecutor(max(1, len(images))) as threads:
            return list(threads.map(embed, images, map(str, itertools.count())))

    def follow_marker(self, name: str) -> bool:
        """Use the cache in which this marker was last left, and return whether there is one.

        A marker goes when its cache does, so it can stand for a full cache.
        """
        assert self.embedder is not None
        cluster = _cluster_in_marker(self.embedder.cache_of(""), name)
        if cluster and _cluster_in_marker(self.embedder.cache_of(cluster), name) is None:
            cluster = None
        self.embedder.cluster = cluster or ""
        return cluster is not None

    def leave_marker(self, name: str) -> None:
        """Put a marker in the cache, if there is one. For a cluster's, the machine's own cache gets a copy."""
        if self.embedder is None:
            return
        letters = np.array(list(self.embedder.cluster.encode()), np.float32)  # A cache holds only vectors.
        for cluster in dict.fromkeys(["", self.embedder.cluster]):
            with self.embedder.cache_of(cluster) as cache:
                if cache:
                    cache.put({f"note:{name}": letters})

    def open_cache(self) -> AbstractContextManager[FeatureCache | None]:
        """Open the cache of this input's embeddings, if it has any and the machine keeps them."""
        return self.embedder.cache() if self.embedder else nullcontext()


def _cluster_in_marker(opened: AbstractContextManager[FeatureCache | None], name: str) -> str | None:
    """Return the cluster that a cache's marker names, which may be empty, or None if it has no such marker."""
    with opened as cache:
        letters = cache.get(f"note:{name}") if cache else None
    return None if letters is None else letters.astype(np.uint8).tobytes().decode()
