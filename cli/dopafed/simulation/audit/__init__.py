"""Attacks on the privacy claim.

`canaries` sends made-up patients through a hospital's own release, and `attack` turns what can be seen of them into a
lower bound on ε. `membership` attacks finished models instead.
"""
