# SHIM
from dopafed_common.inputs.segmentation import MAX_SLICES as MAX_SLICES
from dopafed_common.inputs.segmentation import MIN_STD as MIN_DEVIATION  # noqa: F401
from dopafed_common.inputs.segmentation import sampled as sampled
