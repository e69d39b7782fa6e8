"""What the server asks in each stage, and what it makes of the sums.

`aggregation` has the table of aggregators and feeds each from the earlier ones. `statistics` averages a
sum that is asked several times and reads the counts from it, and `training` takes a step for each sum. `conclusion`
turns the outcome into a run folder.
"""
