# SHIM
from dopafed_common.inputs.backbones.settings import authors_scaling as authors_scaling
