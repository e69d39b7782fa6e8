# SHIM
from dopafed_common.inputs.backbones.files import AbsentError as AbsentError
