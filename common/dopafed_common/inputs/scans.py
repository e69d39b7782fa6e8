# SHIM
from dopafed_common.inputs.segmentation import Scan as Scan
from dopafed_common.inputs.segmentation import Scans as Scans
