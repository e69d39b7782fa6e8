# SHIM
from dopafed_server.planning.forecast import signal_per_patient as signal_per_patient
