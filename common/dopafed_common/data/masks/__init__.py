"""Masks, which outline structures in a picture or a volume.

`finding` lists a dataset's examples with their masks. A `canvas` is an example as a stack of slices, in its own size.
`masks` reads a mask onto that canvas, or says why it does not fit, with `dicom_seg` for DICOM's own format.
`matching` says which structure each mask or segment is, and `placing` lays a cropped or flipped one on its image.
`structures` says which structure each value or colour of a mask means.
"""
