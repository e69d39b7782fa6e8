# SHIM
from dopafed_client.boundary.release import Agreement as Agreement
