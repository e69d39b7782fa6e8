# SHIM
from dopafed_common.models.students.networks import fitted as fitted
from dopafed_common.models.students.networks import probabilities as probabilities
