"""Attacks on the privacy claim.

`canaries` sends made-up patients through a hospital's own release, `attack` scores them, and `bounds` turns the scores
into a lower bound on ε. `membership` attacks finished models instead.
"""
