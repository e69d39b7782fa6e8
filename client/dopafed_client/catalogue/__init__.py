"""A hospital's catalogue of its patients, and their budgets.

`reading` is the only module that looks at a dataset's folders and tables. It is strict, runs before any study is seen,
and gives the `stored` catalogue. The guarantee does not rest on it.

A study sees the catalogue through `selection`, one patient at a time, and only those who can pay. `budgets` works that
out from the `patients` that each dataset has ever had and each study was charged to, which are kept as keyed hashes.
`trial` finds the selected files that a study will not be able to read, `skipped` keeps what the operator was told, and
`past_studies` finds a closed study's examples again.
"""
