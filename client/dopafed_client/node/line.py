# SHIM
from dopafed_client.node.troubles import Line as Line
