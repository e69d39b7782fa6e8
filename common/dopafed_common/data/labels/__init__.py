"""The forms in which labels come.

`table` reads a label file through `sheets` and `columns`, and `finder` matches its rows to files. `folders` and
`medmnist` read the other two forms. Each gives `entry` objects, to which `meanings` then gives a class and `patients`
an owner.
"""
