"""What a study predicts.

Read `task` first. It states the four parts of a task, and `table` lists the tasks. Each task is a folder, whose
`__init__` has its labels, objective and predictor, and whose `metrics` has its scores and their words.

The other modules are what tasks share. `scores` has the stored documents. `exact_scoring` and `private_scoring` give
intervals without and with noise. `classes`, `class_metrics` and `clinical` serve the two tasks whose labels are names.
"""
