# SHIM
from dopafed_client.home.key_files import Sealer as Sealer
