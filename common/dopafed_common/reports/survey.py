# SHIM
from dopafed_common.reports.result import Survey as Survey  # SHIM
