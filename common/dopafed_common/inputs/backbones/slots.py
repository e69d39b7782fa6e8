"""Filling a GPU with images of several patients, so that none can affect another.

Every batch has the same shape, so the same kernels run. An image's row follows from the hash of its own key, and the
rows that no image has chosen are blank. The network must be one whose layers are known to treat rows apart. An image's
result is then the same, to the last bit, whichever images share its batch.
"""

import threading
import zlib
from collections import deque
from concurrent.futures import Future

import numpy as np
import torch
from numpy.typing import NDArray

from dopafed_common.errors import RunError
from dopafed_common.inputs.backbones.embedding import Backbone, Compute
from dopafed_common.inputs.backbones.files import BackboneFiles
from dopafed_common.inputs.backbones.pin import Layers

SLOTS = 32
_Rows = list[NDArray[np.float32]]


class SlottedBackbone(Backbone):
    """A backbone that many threads call at once. Whichever has its turn runs one batch for all that are waiting."""

    def __init__(self, files: BackboneFiles, image_size: int, device: str, layers: Layers = "last") -> None:
        self._turn = threading.Lock()
        self._waiting: list[deque[tuple[NDArray[np.float32], Compute, Future[_Rows]]]] = [deque() for _ in range(SLOTS)]
        super().__init__(files, image_size, device, layers)

    def _run(self, compute: Compute, pixels: NDArray[np.float32], key: str) -> _Rows:
        result = Future[_Rows]()
        # A server could make all pixels alike with a CT window, and so slow the batches. It has no say in the keys.
        self._waiting[zlib.crc32(key.encode()) % SLOTS].append((pixels, compute, result))
        while not result.done():
            with self._turn:
                if not result.done():
                    self._run_a_batch(pixels.shape)
        return result.result()

    def _run_a_batch(self, shape: tuple[int, ...]) -> None:
        taken = {row: waiting.popleft() for row, waiting in enumerate(self._waiting) if waiting}
        _, compute, _ = next(iter(taken.values()))  # An embedder asks the same of every image.
        try:
            batch = np.zeros((SLOTS, *shape), np.float32)
            for row, (pixels, _, _) in taken.items():
                batch[row] = pixels
            with torch.no_grad():
                outputs = [output.cpu().numpy() for output in compute(torch.tensor(batch, device=self._device))]
            for row, (_, _, result) in taken.items():
                result.set_result([output[row].copy() for output in outputs])
        except Exception as error:  # A batch has one shape and finite pixels, so this is the machine's fault.
            for _, _, result in taken.values():
                if not result.done():
                    result.set_exception(RunError(f"The GPU fails on a batch, so the work waits: {error!r:.300}"))
