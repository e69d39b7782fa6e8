"""From a file's bytes to an image (`pixels`) or a `volume`.

`rasters` decodes the ordinary formats. `dicom` reads a `dicom_file` through the `codecs`, and applies its window or its
palette. A volume is put together from a `nifti` file, or from the slices that `dicom_series` has ordered. Each decoder
claims the memory that the file's header asks for before it takes any.
"""
