"""`compare`: dopafed beside its baselines, in one process and with no privacy claim.

`request` checks what was asked for, and `data` reads the patients that every method gets. `training` has the methods
and the in-process trainer. `runs` chooses a setting for each method and scores it, or ranks several backbones.
"""
