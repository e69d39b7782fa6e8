"""`compare`: dopafed beside its baselines, in one process and with no privacy claim.

Every one of the `methods` gets the same `data`. `runs` chooses a setting for each and scores it, `training` and `sums`
do one run, and `outputs` writes the table and the plot. `ranking` instead tries several backbones with dopafed's own
method, and `ranking_outputs` writes what it finds.
"""
