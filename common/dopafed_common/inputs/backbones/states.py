# SHIM
from dopafed_common.inputs.backbones.readouts import Layout as Layout
from dopafed_common.inputs.backbones.readouts import States as States
