"""What the server and the hospitals share. This file holds the settings of a whole process."""

import atexit
import gc
import os

# Each library reads its own when it is imported, and every dopafed process comes through here before that.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

_COLLECTIONS_BETWEEN_FULL_ONES = 1000


def tune_garbage_collector() -> None:
    """Keep Python's collector from searching the libraries' objects again and again, at the start and at the end.

    Importing torch and its neighbours makes very many objects that all stay, and each full collection visits them
    all. Young objects are collected as often as before, so a round's tensors are freed as promptly. Only dopafed's own
    programs call this, because the Python API leaves its caller's process as it is.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTIONS_BETWEEN_FULL_ONES)
    atexit.register(gc.freeze)
