"""`node console`: the officer's commands as pages, which call the same code.

`sessions` keeps the passwords and the logins. `pages` only shows. `decisions` takes the forms, runs each as one of the
`jobs` and shows its outcome. `serving` puts them behind the checks that every request must pass.
"""
