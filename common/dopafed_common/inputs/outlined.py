# SHIM
from dopafed_common.inputs.reader import InputReader as OutlineReader  # noqa: F401
from dopafed_common.inputs.segmentation import COLOURS as COLOURS
from dopafed_common.inputs.segmentation import Points as Points
from dopafed_common.inputs.segmentation import Slices as Slices
