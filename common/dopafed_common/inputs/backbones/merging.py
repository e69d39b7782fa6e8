# SHIM
from dopafed_common.inputs.backbones.embedding import merge_patches as merge_patches
