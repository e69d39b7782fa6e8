"""What each stage computes for one patient, or for one teacher's patients.

A `contribution` gets the query and one patient's examples from the boundary, and returns one vector, which the boundary
clips. It keeps nothing of a patient, and cannot import the ledger, the keys or the wire. `table` lists one for each
stage: `counts` has those of the survey, the statistics and the evaluation, beside `gradients` and `votes`.
"""
