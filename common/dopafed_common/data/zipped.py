"""Opening a part of a zip file, such as an .npz or an xlsx file, so that reading it takes little memory."""

import zipfile
from typing import IO

from dopafed_common.data.limits import NotReadable


def open_member(zipped: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Read the stream with a size. It then never gives more than the size that the zip file states."""
    # zipfile unpacks the other methods without a bound, whatever size is asked for.
    if zipped.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise NotReadable("is packed by a method that NumPy and spreadsheets do not use. Save it again.")
    return zipfile.ZipFile.open(zipped, name)
