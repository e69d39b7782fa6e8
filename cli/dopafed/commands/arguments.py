"""What no command takes, whichever argument it is given as."""

import click

from dopafed_common.data.links import refuse_loop

_MAX_NUMBER = 2**63


def with_checked_arguments(command: click.Command) -> click.Command:
    """Has `command` and those under it refuse a loop of symbolic links, and a number that would overflow."""
    for inner in command.commands.values() if isinstance(command, click.Group) else ():
        with_checked_arguments(inner)
    for parameter in command.params:
        parameter.callback = parameter.callback or _checked
    return command


def _checked(_: click.Context, parameter: click.Parameter, value: object) -> object:
    for one in value if isinstance(value, tuple) else (value,):
        if isinstance(one, int | float) and not abs(one) < _MAX_NUMBER:
            raise click.BadParameter("it has too many digits, or is not a finite number.")
        if isinstance(one, str) and (isinstance(parameter.type, click.Path) or parameter.name == "model"):
            refuse_loop(one)
    return value
