"""From noisy votes to a student's labels.

`settings` fills in the defaults, and says beforehand how many labels will be right. After the votes, `labels` turns the
noisy totals into what the student learns from.
"""
