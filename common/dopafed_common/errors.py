"""The failures that are told to a user in words, without a traceback."""

from collections.abc import Sequence

MOST_LISTED = 20


class DopafedError(Exception):
    """A failure whose message names the cause."""


class UserError(DopafedError):
    """A mistake that the user can mend. The message says how."""


class RunError(DopafedError):
    """A run that could not go on."""


def listed(heading: str, problems: Sequence[str]) -> UserError:
    lines = [f"  - {problem}" for problem in problems[:MOST_LISTED]]
    if len(problems) > MOST_LISTED:
        lines.append(f"  ... and {len(problems) - MOST_LISTED} more")
    return UserError("\n".join([heading, *lines]))


class BackboneError(UserError):
    """The backbone raised an error."""
