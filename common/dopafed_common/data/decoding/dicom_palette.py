"""From a DICOM picture's indices to the colours of its palette: DICOM PS3.3, C.7.9."""

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels import apply_color_lut

from dopafed_common.data.decoding.picture import by_depth
from dopafed_common.data.limits import NotReadable

_SEGMENTED = [f"Segmented{colour}PaletteColorLookupTableData" for colour in ("Red", "Green", "Blue", "Alpha")]
# The kinds of segment. A third repeats earlier segments.
_LISTED, _LINEAR = 0, 1


def from_palette(indices: NDArray[np.generic], dataset: Dataset) -> NDArray[np.float32]:
    for name in _SEGMENTED:
        segments = dataset.get(name)
        if segments:
            _check_segments(segments, dataset)
    colours = apply_color_lut(indices, dataset)[..., :3]
    # Some devices keep 8-bit entries in 16-bit words, so the depth is read from the whole palette.
    entries, first, _ = dataset.RedPaletteColorLookupTableDescriptor
    brightest = apply_color_lut(first + np.arange(min(entries or 2**16, 2**16)), dataset).max()
    return by_depth(colours, 8 if brightest < 256 else 16)


def _check_segments(segments: bytes, dataset: Dataset) -> None:
    """A segment of 6 bytes can stand for 65,535 entries, or repeat others, and pydicom expands whatever it is given."""
    is_wide = dataset.RedPaletteColorLookupTableDescriptor[2] != 8
    order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
    words = np.frombuffer(segments, f"{order}u2" if is_wide else "u1").tolist()
    # Each is the place of a run of segments and their number, where 0 stands for all that follow.
    runs, work = [(0, 0)], 0
    while runs:
        start, count = runs.pop()
        place, work = start, work + len(words) // 256  # pydicom copies the words for each run.
        while place + 1 < len(words):
            kind, length = words[place : place + 2]
            size = length if kind == _LISTED else 1 if kind == _LINEAR else 2 if is_wide else 4
            if kind not in (_LISTED, _LINEAR):
                low, high = np.frombuffer(segments, f"{order}u2", 2, (place + 2) * (1 + is_wide)).tolist()
                runs.append((start + (high << 16 | low), length))
            place, work, count = place + 2 + size, work + 1 + length, count - 1
            if work > 2**19:
                raise NotReadable("has a palette of far more than 65,536 colours. Export it as RGB.")
            if count == 0:
                break
