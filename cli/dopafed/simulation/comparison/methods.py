# SHIM
from dopafed.simulation.comparison.training import DOPAFED as DOPAFED
from dopafed.simulation.comparison.training import METHODS as METHODS
from dopafed.simulation.comparison.training import Method as Method
from dopafed.simulation.comparison.training import Setting as Setting
