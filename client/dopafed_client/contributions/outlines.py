"""Training to outline: the mean of the gradients of a patient's pictures or volumes, each with all its slices."""

from dopafed_client.contributions.contribution import Contribution, VectorOf
from dopafed_common.models.networks import load_weights
from dopafed_common.models.outliner import Outliner
from dopafed_common.models.spec import OutlineSpec


def outline_gradients(spec: OutlineSpec) -> Contribution:
    network = Outliner(spec)

    def answering(query: bytes) -> VectorOf:
        load_weights(network, query)
        return lambda patient: patient.mean(lambda one: network.gradients(one.inputs[0][None])[0].double().numpy())

    return answering
