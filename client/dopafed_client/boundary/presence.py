# SHIM
from dopafed_client.boundary.faults import Presence as Presence  # SHIM
