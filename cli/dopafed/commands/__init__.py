"""The command line. A command parses its arguments, calls the public API or the code that does the work, and prints.

`main` joins the groups of commands, and turns errors into a message and a status. `options` has the flags that several
commands share. Each command imports what it needs when it runs, so that `--help` answers at once. A command's docstring
and the `help` of its parameters are also its entry in the manual.
"""
