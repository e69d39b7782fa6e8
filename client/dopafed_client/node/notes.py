# SHIM
from dopafed_client.node.connection import Notes as Notes
from dopafed_client.node.connection import heed_mark as heed_mark
