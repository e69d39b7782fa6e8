# SHIM
from dopafed_server.planning.models import tuning_of as tuning_of
