# SHIM
from dopafed_common.data.read_options import AS_FOUND as AS_FOUND
from dopafed_common.data.read_options import IGNORE as IGNORE
from dopafed_common.data.read_options import LABEL_OPTIONS as LABEL_OPTIONS
from dopafed_common.data.read_options import NONE as NONE
from dopafed_common.data.read_options import PATIENT_OPTIONS as PATIENT_OPTIONS
from dopafed_common.data.read_options import ReadOptions as Reading  # noqa: F401
