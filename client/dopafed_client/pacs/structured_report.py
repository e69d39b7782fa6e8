"""A label, a number or a risk as a DICOM structured report: a measurement report of template 1500, by highdicom."""

import hashlib
from collections.abc import Callable, Sequence
from importlib.metadata import version

import highdicom
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes

from dopafed_common.data.masks.writing import fix_copied_fields, short_text
from dopafed_common.models.classifier import Classifier
from dopafed_common.tasks.task import Answer

_NOTICE = (
    "For research only, and not for diagnosis. This is the unverified answer of a model that is no medical device."
)
_OWN_SCHEME = "99DOPAFED"
"""The numbers' names are the study's own, so they get codes in a private scheme."""


def structured_report(
    sources: Sequence[Dataset],
    answer: Answer,
    model: Classifier,
    name: str,
    model_version: str,
    uid_of: Callable[..., str],
) -> Dataset:
    """Return the report of a model's answer for some images. `uid_of` makes a UID that is fixed for its arguments."""
    for source in sources:
        fix_copied_fields(source)
    own_study = [one for one in sources if one.StudyInstanceUID == sources[0].StudyInstanceUID]
    algorithm = sr.AlgorithmIdentification(name, model_version)
    unit = _unit(answer.details.get("measured_in"))
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(uid_of("tracking", *sorted(one.SOPInstanceUID for one in sources)), name),
        algorithm_id=algorithm,
        measurements=[sr.Measurement(_own_code(key), value, unit) for key, value in answer.values.items()],
        source_images=[sr.SourceImageForMeasurementGroup(one.SOPClassUID, one.SOPInstanceUID) for one in sources],
    )
    texts = [(codes.DCM.Finding, answer.label or model.task.words.empty_label)]
    texts += [(codes.DCM.Comment, words) for words in (_NOTICE, model.warning) if words]
    group[0].ContentSequence.extend(sr.TextContentItem(kind, words, "CONTAINS") for kind, words in texts)
    device = sr.DeviceObserverIdentifyingAttributes(uid_of("device"), name, "dopafed", name, model_version)
    observer = sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device))
    content = sr.MeasurementReport(observer, codes.SCT.ImagingProcedure, imaging_measurements=[group])
    return sr.ComprehensiveSR(
        evidence=[*own_study, *(one for one in sources if one.StudyInstanceUID != sources[0].StudyInstanceUID)],
        content=content,
        series_instance_uid=highdicom.UID(),
        series_number=901,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="dopafed",
        software_versions=version("dopafed"),
        is_complete=True,
        specific_character_set="ISO_IR 192",
    )


def _own_code(name: str) -> sr.CodedConcept:
    return sr.CodedConcept(hashlib.sha256(name.encode()).hexdigest()[:16], _OWN_SCHEME, short_text(name))


def _unit(name: str | None) -> sr.CodedConcept:
    """Return a study's unit, which is free text and so need not be one of UCUM's."""
    return _own_code(name) if name else sr.CodedConcept("1", "UCUM", "no units")
