# SHIM
from dopafed_common.models.tunable import require_tunable as require_tunable
