# SHIM
from dopafed_server.app import hand_over as hand_over
