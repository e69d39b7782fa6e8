"""Loops of symbolic links."""

import errno
import os
from pathlib import Path

from dopafed_common.errors import UserError

LOOP = "leads into a loop of symbolic links. Remove the link, or point it at a real file or folder."


def is_loop(path: Path | str) -> bool:
    """Python's own tests of a path take a loop of symbolic links for nothing at all."""
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        return getattr(error, "errno", None) == errno.ELOOP
    return False


def refuse_loop(path: Path | str) -> None:
    if is_loop(path):
        raise UserError(f"{path} {LOOP}")
