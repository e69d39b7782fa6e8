# SHIM
from dopafed.simulation.demo import CLASSES as CLASSES
from dopafed.simulation.demo import write_cells as write_cells
