# SHIM
from dopafed.simulation.run import with_overlap as with_overlap
