# SHIM
from dopafed_client.node.troubles import from_server as from_server
