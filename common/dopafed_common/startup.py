"""Settings for the processes that are dopafed's own. The Python API leaves its caller's process as it is."""

import atexit
import gc

_COLLECTIONS_BETWEEN_FULL_ONES = 1000


def tune_garbage_collector() -> None:
    """Keep Python's collector from searching the libraries' objects again and again, at the start and at the end.

    Importing torch and its neighbours makes very many objects that all stay, and each full collection visits them
    all. Young objects are collected as often as before, so a round's tensors are freed as promptly.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTIONS_BETWEEN_FULL_ONES)
    atexit.register(gc.freeze)
