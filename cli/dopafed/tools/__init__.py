"""What the commands do on one machine, beside running a server or a node.

`simulation` and `trial` set up a whole study, with an `operator` who stands in for a person, and `demo` runs one on
generated `cells`. `checking` looks at a dataset. `comparison` and `audit` measure what privacy costs and whether the
claim holds. `prediction`,
`evaluation`, `export`, `attention` and `web` use a finished model.
"""
