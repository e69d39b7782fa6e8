"""A hospital's own model, made of the shared one and its own patients. Nothing here is private, and nothing is sent.

`patients` finds who may train and who may be scored. `fitting` is the method, and `models` applies it to a shared
model, which gives one model that is trained alone and one that is adapted. `run` scores those beside the shared model,
says which to use and writes the run folder. `evaluation` scores any model on labelled images at hand.
"""
