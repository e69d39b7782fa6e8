"""A deployment for trying out, in which no person approves the study.

`setup` makes the server's home and the hospitals', and `hospital` runs one of those until the study ends.
"""
