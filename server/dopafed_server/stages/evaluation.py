# SHIM
from dopafed_server.stages.aggregation import Evaluating as Evaluating
