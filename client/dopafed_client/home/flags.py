# SHIM
from dopafed_client.home.folder import is_abandoned as is_abandoned
from dopafed_client.home.folder import raised_flag as raised_flag
