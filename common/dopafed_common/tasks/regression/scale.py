# SHIM
from dopafed_common.tasks.regression.metrics import Scale as Scale  # SHIM
