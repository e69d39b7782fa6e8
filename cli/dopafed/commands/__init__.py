"""The command line. A command parses its arguments, calls the code that does the work, and prints.

`main` joins the groups of commands, and turns errors into a message and a status. Each command imports what it needs
when it runs, so that `--help` answers at once.
"""
