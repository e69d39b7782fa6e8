"""Using a model that outlines.

`predicting` writes a row and a mask for each example, and `mask_files` makes that mask in the format of its input.
"""
