# SHIM
from dopafed_common.models.students.networks import PENALTY as PENALTY
from dopafed_common.models.students.networks import refit as refit
