# SHIM
from dopafed_client.home.credentials import proxy_for as proxy_for
from dopafed_client.home.credentials import route_to as route_to
