"""An outline as a file, in its input's own size and geometry: PNG, NIfTI or DICOM SEG."""

import gzip
import io
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.decoding import nifti
from dopafed_common.data.decoding.dicom_file import open_dicom
from dopafed_common.data.decoding.dicom_series import slices_of, stacked
from dopafed_common.data.decoding.picture import is_dicom
from dopafed_common.data.limits import ImageError
from dopafed_common.data.outlines.canvas import Canvas, the_piece
from dopafed_common.data.outlines.structures import Flags, Structures
from dopafed_common.data.pieces import Files
from dopafed_common.models.classifier import Classifier

# An anonymiser may have removed these, and a SEG must have them, if only empty.
_COPIED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber", "ReferringPhysicianName"),
)


def mask_file(model: Classifier, files: Files, canvas: Canvas, flags: Flags) -> tuple[str, bytes]:
    """Its extension and its content."""
    stored, content = canvas.as_stored(flags), files.content(files.paths[0])
    if canvas.geometry is None:
        Image.fromarray(_values(model, stored, 255)).save(file := io.BytesIO(), "PNG")
        return ".png", file.getvalue()
    if not is_dicom(content):
        return ".nii.gz", _nifti(content, _values(model, stored, 1))
    try:
        return ".dcm", _seg(model, files, stored)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ImageError(
            f"{files.source} lacks what a DICOM SEG must copy from it ({error!s:.200}). Export it again, or as NIfTI."
        ) from None


def _values(model: Classifier, flags: Flags, alone: int) -> NDArray[Any]:
    """The declared value that best says each pixel's structures. If none is declared, the last one's place."""
    structures = Structures(model.classes, model.spec.mask_values)
    table = structures.table()
    if not structures.values or (structures.has_colours and flags.ndim == 3):
        table = {(0, 0, 0): 0} | {
            (alone if len(model.classes) == 1 else n + 1,) * 3: 1 << n for n in range(len(model.classes))
        }
    has_colours = any(len(set(value)) > 1 for value in table)
    chosen = np.zeros((int(flags.max()) + 1, 3), np.uint8 if max(map(max, table)) < 256 else np.uint16)
    for own in {int(one) for row in flags for one in np.unique(row)}:
        chosen[own] = max(
            table, key=lambda value: ((table[value] & own).bit_count(), -(table[value] & ~own), table[value])
        )
    return (chosen if has_colours else chosen[:, 0])[flags]


def _nifti(original: bytes, values: NDArray[Any]) -> bytes:
    import nibabel

    theirs = nifti.opened(original)[0]
    image: Any = nibabel.Nifti1Image(values.T, theirs.get_best_affine())
    image.set_sform(*theirs.get_sform(coded=True))
    image.set_qform(*theirs.get_qform(coded=True))
    image.header["xyzt_units"] = theirs["xyzt_units"]
    return gzip.compress(image.to_bytes(), 6, mtime=0)


def _seg(model: Classifier, files: Files, flags: Flags) -> bytes:
    import highdicom
    from pydicom.sr.codedict import codes

    paths = the_piece(files, model.spec.input.per).paths
    headers: dict[Any, Any] = {path: open_dicom(io.BytesIO(files.content(path)), header_only=True) for path in paths}
    ordered = stacked([one for path, header in headers.items() for one in slices_of(path, header)])[0]
    for header in headers.values():
        header.update({keyword: "" for keyword in _COPIED if keyword not in header})
    sources = [headers[path] for path in dict.fromkeys(one.path for one in ordered)]
    if ordered[0].frame is not None:
        flags = flags[np.argsort([one.frame or 0 for one in ordered])]
    algorithm = highdicom.AlgorithmIdentificationSequence(
        "dopafed", codes.DCM.ArtificialIntelligence, version("dopafed")
    )
    tissue = codes.SCT.Tissue
    segments = [
        highdicom.seg.SegmentDescription(number, name[:64], tissue, tissue, "AUTOMATIC", algorithm)
        for number, name in enumerate(model.classes, 1)
    ]
    seg = highdicom.seg.Segmentation(
        source_images=sources,
        pixel_array=np.stack([(flags >> place & 1).astype(np.uint8) for place in range(len(segments))], axis=-1),
        segmentation_type="BINARY",
        segment_descriptions=segments,
        series_instance_uid=highdicom.UID(),
        series_number=900,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="dopafed",
        manufacturer_model_name="dopafed",
        software_versions=version("dopafed"),
        device_serial_number="0",
        series_description="Research outline, not for diagnosis",
        specific_character_set="ISO_IR 192",
    )
    seg.save_as(file := io.BytesIO())
    return file.getvalue()
