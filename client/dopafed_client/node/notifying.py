# SHIM
from dopafed_client.node.service import Notifier as Notifier
