# SHIM
from dopafed.simulation.trial import Ticket as Ticket
from dopafed.simulation.trial import set_up as set_up
