"""What an example's headers say about how it was taken: its modalities and its fields of view."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from dopafed_common.data.decoding.pixels import is_dicom
from dopafed_common.data.example_types import ExampleType
from dopafed_common.data.headers import header_in
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import explained
from dopafed_common.data.sources import VolumeSource

_RADIOGRAPHY = frozenset({"CR", "DX", "RG"})
# These say how a file was made, and not what took the image.
_NO_MODALITY = frozenset({"", "OT", "SC"})


class Acquisition(NamedTuple):
    """How one example was taken."""

    modalities: frozenset[str]
    """DICOM's codes for the modalities. Other formats have none."""
    fields_of_view: tuple[float, ...]
    """The longest side in millimetres, of each volume or image whose file gives its spacing."""


def acquisition_of(files: Files, example_type: ExampleType) -> Acquisition:
    """Read an example's headers. This raises ImageError if they are damaged."""
    modalities, lengths = set(), []
    for source in example_type.instance_sources(files):
        if source.kind == "tile":  # A slide is never read whole.
            continue
        if isinstance(source, VolumeSource):
            modalities |= {header_in(files.content(part.paths[0])).modality.upper() for part in source.parts[1:]}
        content, length = files.content(source.paths[0]), None
        if is_dicom(content):
            from dopafed_common.data.decoding.dicom_file import open_dicom, pixel_spacing  # pydicom is slow to import.

            with explained(source.paths[0]):
                header = open_dicom(content, header_only=True)
                modalities.add(str(header.get("Modality") or "").strip().upper())
                spacing = pixel_spacing(header)
                if spacing:
                    rows, columns = int(header.get("Rows") or 0), int(header.get("Columns") or 0)
                    length = max(spacing[0] * rows, spacing[1] * columns)
        if isinstance(source, VolumeSource):
            geometry = source.geometry()
            with explained(files.source):
                length = max(axis.length for axis in geometry.axes)
        if length and math.isfinite(length):
            lengths.append(length)
    return Acquisition(frozenset(modalities - _NO_MODALITY), tuple(lengths))


def with_equivalents(modalities: Iterable[str]) -> frozenset[str]:
    """Add the codes that name the same kind of image. Plain X-rays have three."""
    own = frozenset(modalities)
    return own | _RADIOGRAPHY if own & _RADIOGRAPHY else own
