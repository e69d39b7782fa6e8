# SHIM
from dopafed_server.planning.earlier import Checkpoint as Checkpoint
from dopafed_server.planning.earlier import checkpoint_of as checkpoint_of
