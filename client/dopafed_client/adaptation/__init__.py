"""A hospital's own model, made of the shared one and its own patients. Nothing here is private, and nothing is sent.

`patients` finds who may train and who may be scored, and `examples` reads them. `fitting` makes two heads, one alone
and one on top of the shared model. `verdict` scores those beside the shared model, and `run` writes the run folder.
`hospitals` does the same for every hospital of a simulation or a comparison.
"""
