"""What a finished study leaves in its run folder.

`folder` writes and reads the files. `result` is result.json, `summary` says the same in words, and `pages` shows it as
a report. `participation` and `releases` say who answered which round. `votes`, `attention` and `pictures` belong to a
study that has a student.
"""
