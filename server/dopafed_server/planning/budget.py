# SHIM
from dopafed_server.planning.proposal import stages_for as stages_for
