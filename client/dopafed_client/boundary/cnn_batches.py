# SHIM
from dopafed_client.boundary.batches import CnnSource as CnnWalk  # noqa
