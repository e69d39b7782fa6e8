"""Masks, which segment structures in an image or a volume.

`finding` lists a dataset's examples with their masks. A `canvas` is an example as a stack of slices, in its own size.
`masks` reads a mask onto that canvas, or says why it does not fit, with `dicom_seg` and `rtstruct` for DICOM's own
formats. A study's `structures` are found in it by `matching`, or by the `labels` that its dataset declares. `unknown`
says which of them an example does not delineate.
"""
