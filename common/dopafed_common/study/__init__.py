"""The plan that a researcher writes, and the study that hospitals approve.

`file` reads a study file as a `plan`, in which most settings may be left out. The server fills those in, and the
resulting `terms` are what the digest covers. `guarantee` works out ε from the terms alone, and `describe` puts them in
words.
"""
