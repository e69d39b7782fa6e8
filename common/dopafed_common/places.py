"""Where state and caches go when the user does not say."""

import os
from pathlib import Path

import platformdirs

NODE_FOLDER = "node"
"""The folder of a home in which a node keeps its state."""
MODEL, STUDENT = "model.safetensors", "student.safetensors"
"""The files of a run folder that can answer. `reports.folder` has the others, and is slow to import."""


def home_folder(given: Path | None) -> Path:
    """Return the home that was given, or else the one in DOPAFED_HOME, or else the user's default."""
    chosen = given or os.environ.get("DOPAFED_HOME") or platformdirs.user_data_path("dopafed")
    return Path(chosen).expanduser().absolute()


def cache_folder() -> Path:
    """Return the cache of the commands that have no home. A server or a node keeps its cache in its own."""
    return Path(os.environ.get("DOPAFED_CACHE") or platformdirs.user_cache_path("dopafed")).expanduser().absolute()
