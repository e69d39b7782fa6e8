"""`simulate`: a real server and real hospitals, as processes on one machine.

`setup` cuts the data into `shares` and lays out a home for each process. `run` starts the `launcher`, which forks them,
and `watch` follows the `events` that they report.
"""
