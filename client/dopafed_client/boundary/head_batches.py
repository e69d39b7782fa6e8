# SHIM
from dopafed_client.boundary.batches import HeadSource as HeadWalk  # noqa
