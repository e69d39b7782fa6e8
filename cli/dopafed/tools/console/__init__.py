"""`node console`: the officer's commands as pages, which call the same code.

`users` keeps the passwords and `sessions` the logins. `pages` only shows, and `decisions` only takes forms, each of
which runs as one of the `jobs`. `serving` puts them behind the checks that every request must pass.
"""
