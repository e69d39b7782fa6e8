"""From a file's bytes to a `picture`.

`rasters` decodes the ordinary formats. `dicom` reads a `dicom_file` through the `codecs`, and applies its window or its
palette. Each decoder claims the memory that the file's header asks for before it takes any.
"""
