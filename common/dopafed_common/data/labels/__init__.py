"""The forms in which labels come.

`table` reads a label file through `sheets`, gives its `columns` their `roles`, and follows each row's `references` to
files. `folders` and `medmnist` read the other two forms, and `strays` are left out. Each form gives a `dataset` of
rows, to which `patients` gives their ids. `guesses`, `exams` and `unused` say what may have been misread.
"""
