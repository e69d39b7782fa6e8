"""What a finished study leaves in its run folder.

`folder` writes and reads the files. `result` is result.json, and `narrative` says in sentences what the study did.
`summary` puts both in words, and `pages` shows them as a report. `participation` and `releases` say who answered which
round. `votes`, `attention` and `pictures` belong to a study that has a student.
"""
