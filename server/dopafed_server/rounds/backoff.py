# SHIM
from dopafed_server.rounds.attendance import Backoff as Backoff
