"""Studies on one machine: `simulate`, the demo, a trial deployment, `compare` and `audit`.

In a simulation, `shares` deals one dataset out, and `setup` lays out a home for the server and for each hospital. `run`
starts the `launcher`, which forks them as real processes, and `watch` follows what they report.
"""
