# SHIM
from dopafed_client.home.folder import network_disk as network_disk
