"""`compare`: dopafed beside its baselines, in one process and with no privacy claim.

`request` checks and runs what was asked for. `data` reads the patients that every method gets. `training` has the
methods and the in-process trainer. `runs` tunes and scores each method, or ranks backbones, and `outputs` words that.
"""
