# SHIM
from dopafed.simulation.trial import add_own_share as add_own_share
from dopafed.simulation.trial import take_part as take_part
