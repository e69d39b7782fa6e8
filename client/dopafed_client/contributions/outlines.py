"""Training to outline: the mean of the gradients of a patient's pictures or volumes, each with all its slices."""

from dopafed_client.contributions.contribution import Contribution, VectorOf
from dopafed_common.models.model import load_weights
from dopafed_common.models.segmenter import Segmenter
from dopafed_common.models.spec import SegmentationSpec


def outline_gradients(spec: SegmentationSpec) -> Contribution:
    network = Segmenter(spec)

    def answering(query: bytes) -> VectorOf:
        load_weights(network, query)
        return lambda patient: patient.mean(lambda one: network.gradients(one.inputs[0][None])[0].double().numpy())

    return answering
