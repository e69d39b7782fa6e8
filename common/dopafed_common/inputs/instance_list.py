"""The instances that a model takes of one example, as a list that does not hold a slide's tiles."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.instances import Instance, InstanceSource

UsedSources = list[tuple[InstanceSource, list[int]]]
"""Some of an example's sources, each with the numbers of its instances that are used."""
_MAX_HELD = 256


class Instances(Sequence[Instance]):
    """A few instances are decoded at once and held. Of many, each is decoded anew whenever it is asked for.

    So any use of the list may raise ImageError.
    """

    def __init__(self, used: UsedSources, left_out: int, window: CtWindow | None, size: int) -> None:
        self.used = used
        self.left_out = left_out
        """How many further instances the example has."""
        self._window, self._size = window, size
        self._places = [(source, number) for source, numbers in used for number in numbers]
        self._held = list(self._decoded(used)) if len(self._places) <= _MAX_HELD else []

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Instance]:
        return iter(self._held) if self._held else self._decoded(self.used)

    def __getitem__(self, index: int | slice) -> Any:
        if self._held:
            return self._held[index]
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        source, number = self._places[index]
        (instance,) = self._decoded([(source, [number])])
        return instance

    def _decoded(self, used: UsedSources) -> Iterator[Instance]:
        streams = (source.stream(self._window, self._size, numbers) for source, numbers in used)
        return itertools.chain.from_iterable(streams)
