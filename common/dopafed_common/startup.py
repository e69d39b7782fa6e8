# SHIM
from dopafed_common import tune_garbage_collector as tune_garbage_collector
