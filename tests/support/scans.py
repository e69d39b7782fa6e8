"""One small scan, written in each of the forms that hospitals have."""

import gzip
import zlib

import nibabel
import numpy as np
from pydicom import uid

from dicoms import item, write_dicom

SPACING = (2.5, 0.8, 0.5)
"""Between slices, rows and columns."""
AXIAL = [1, 0, 0, 0, 1, 0]


def phantom(seed=0, shape=(12, 20, 24), lump=None):
    """Hounsfield units, from the feet up, from front to back and from right to left. No two axes look alike."""
    z, y, x = np.indices(shape)
    values = np.random.default_rng(seed).normal(0, 20, shape) + 12 * z + 5 * y - 3 * x - 100
    if lump is not None:
        values[lump, 3:9, 4:10] += 900
    return values.astype(np.int16)


def write_series(folder, scan, syntax=uid.ExplicitVRLittleEndian, *, heights=None, **tags):
    """Names and instance numbers are shuffled, and each slice has a rescale and a window of its own."""
    heights = SPACING[0] * np.arange(len(scan)) if heights is None else heights
    usual = {"Modality": "CT", "SOPClassUID": uid.CTImageStorage, "PatientID": "P1", "StudyInstanceUID": "1.2.3"}
    usual |= {"SeriesInstanceUID": uid.generate_uid(), "ImageOrientationPatient": AXIAL, "PixelSpacing": [*SPACING[1:]]}
    paths = []
    for number, (values, height) in zip(
        np.random.default_rng(1).permutation(len(scan)), zip(scan, heights, strict=True), strict=True
    ):
        own = {"ImagePositionPatient": [-5, 7, round(float(height) - 30, 3)], "InstanceNumber": int(number)}
        own |= {
            "RescaleSlope": 1,
            "RescaleIntercept": -1024 - int(number),
            "WindowCenter": int(number),
            "WindowWidth": 90,
        }
        stored = (values + 1024 + number).astype(np.uint16)
        paths.append(write_dicom(folder / f"IM{number}", stored, syntax, **usual | own | tags))
    return paths


def write_sagittal(folder, scan):
    """Rows run to the feet and columns to the back."""
    tags = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": 0, "SeriesInstanceUID": "1.2.9"}
    tags |= {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "PixelSpacing": [*SPACING[:2]]}
    for x in range(scan.shape[2]):
        write_dicom(folder / f"{x}.dcm", scan[::-1, :, x], ImagePositionPatient=[x * SPACING[2], 0, 0], **tags)
    return folder


def write_enhanced(path, scan, syntax=uid.ExplicitVRLittleEndian, **tags):
    order = np.random.default_rng(2).permutation(len(scan))
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=AXIAL)],
        PixelMeasuresSequence=[item(PixelSpacing=[*SPACING[1:]])],
        PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1024)],
    )
    frames = [item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, SPACING[0] * int(z)])]) for z in order]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames}
    return write_dicom(
        path, (scan[order] + 1024).astype(np.uint16), syntax, frames=True, Modality="CT", **groups | tags
    )


def write_nifti(path, scan, codes="LPS", kind=nibabel.Nifti1Image):
    image = kind(scan.T, np.diag([-SPACING[2], -SPACING[1], SPACING[0], 1]))
    turns = nibabel.orientations.ornt_transform(*map(nibabel.orientations.axcodes2ornt, ("LPS", codes)))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.as_reoriented(turns).to_filename(path)
    return path


def write_export(folder, exams=4, shape=(6, 20, 24)):
    """As a PACS writes a disc. The odd exams have a lump, and each has two series, a localizer and a report."""
    rows = ["AccessionNumber,label"]
    for number in range(exams):
        study = folder / "DICOM" / f"PA{number}" / "ST0"
        ids = {"PatientID": f"K{number}", "AccessionNumber": str(100 + number), "StudyInstanceUID": f"1.2.{number + 1}"}
        scan = phantom(number, shape, lump=4 if number % 2 else None)
        write_series(study / "SE1", scan, SeriesDescription="Lunge 1.0 B70", BodyPartExamined="THORAX", **ids)
        write_series(study / "SE2", scan[:4] // 2, SeriesDescription="Abdomen", **ids)
        write_dicom(
            study / "SE0" / "IM0", scan[:, 9], Modality="CT", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **ids
        )
        write_dicom(study / "SE9" / "IM0", scan[0], Modality="SR", **ids)
        rows.append(f"{100 + number},{'lump' if number % 2 else 'clear'}")
    (folder / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


def write_itk(path, scan, packed=False, order="<"):
    """NRRD or MetaImage, by the name's ending. The rows are stored from back to front."""
    voxels, top = scan[:, ::-1].astype(f"{order}i2").tobytes(), SPACING[1] * (scan.shape[1] - 1)
    sizes = " ".join(map(str, scan.shape[::-1]))
    if path.suffix == ".nrrd":
        lines = ["NRRD0004", "# A comment", "type: short", "dimension: 3", f"sizes: {sizes}"]
        lines += ["space: right-anterior-superior", "space directions: (-0.5,0,0) (0,0.8,0) (0,0,2.5)"]
        lines += [f"space origin: (0,{-top},0)", f"endian: {'big' if order == '>' else 'little'}"]
        lines += [f"encoding: {'gzip' if packed else 'raw'}", ""]
        voxels = gzip.compress(voxels) if packed else voxels
    else:
        lines = ["ObjectType = Image", "NDims = 3", f"BinaryDataByteOrderMSB = {order == '>'}"]
        lines += [f"CompressedData = {packed}", "TransformMatrix = 1 0 0 0 -1 0 0 0 1", f"Offset = 0 {top} 0"]
        lines += ["ElementSpacing = 0.5 0.8 2.5", f"DimSize = {sizes}", "ElementType = MET_SHORT"]
        lines += ["ElementDataFile = LOCAL"]
        voxels = zlib.compress(voxels) if packed else voxels
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join([*lines, ""]).encode() + voxels)
    return path


def write_spect(path, scan, kind="RECON TOMO", **tags):
    """The frames run from the head down, and the columns from left to right."""
    corner = [SPACING[2] * (scan.shape[2] - 1), 0, SPACING[0] * (len(scan) - 1)]
    usual = {
        "Modality": "NM",
        "SOPClassUID": uid.NuclearMedicineImageStorage,
        "ImageType": ["ORIGINAL", "PRIMARY", kind, "EMISSION"],
        "SpacingBetweenSlices": SPACING[0],
        "PixelSpacing": [*SPACING[1:]],
        "DetectorInformationSequence": [item(ImageOrientationPatient=[-1, 0, 0, 0, 1, 0], ImagePositionPatient=corner)],
    }
    return write_dicom(path, scan[::-1, :, ::-1], frames=True, **usual | tags)
