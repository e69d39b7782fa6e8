"""Loops of symbolic links. The command line imports this module before it has loaded any large library."""

import errno
import os
from pathlib import Path

from dopafed_common.errors import UserError

LOOP = "leads into a loop of symbolic links. Remove the link, or point it at a real file or folder."


def is_loop(path: Path | str) -> bool:
    """Return whether a path leads into a loop of symbolic links, which Python's own tests take for a missing file."""
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        return getattr(error, "errno", None) == errno.ELOOP
    return False


def refuse_loop(path: Path | str) -> None:
    """Raise UserError if a path leads into a loop of symbolic links."""
    if is_loop(path):
        raise UserError(f"{path} {LOOP}")
