"""Using a model that outlines.

`predicting` writes a row and a mask for each example, and `mask_files` makes that mask in the format of its input.
`seg_file` writes the DICOM SEG, or says why a series can have none.
"""
