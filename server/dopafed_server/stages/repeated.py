# SHIM
from dopafed_server.stages.statistics import Repeated as Repeated
