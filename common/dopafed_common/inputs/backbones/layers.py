# SHIM
from dopafed_common.inputs.backbones.pin import LAYERS as LAYERS  # SHIM
from dopafed_common.inputs.backbones.pin import Layers as Layers  # SHIM
