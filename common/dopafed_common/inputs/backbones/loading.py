# SHIM
from dopafed_common.inputs.backbones.transformers_network import import_transformers as import_transformers
