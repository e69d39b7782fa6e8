"""Masks, which segment structures in an image or a volume.

`finding` lists a dataset's examples with their masks. A `canvas` is an example as a stack of slices, in its own size.
`masks` reads a mask onto that canvas, or says why it does not fit, with `dicom_seg` for DICOM's own format.
`structures` says which of a study's structures each mask, segment, value or colour means.
"""
