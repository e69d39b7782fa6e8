"""From noisy votes to a student's labels.

`settings` fills in the defaults, and `outlook` says beforehand how many labels will be right. After the votes,
`smoothing` takes noise out of the totals, `discriminant` reads the classes' shares and means from votes by likeness,
and `labels` turns either into what the student learns from.
"""
