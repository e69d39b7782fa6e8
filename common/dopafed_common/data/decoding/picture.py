# SHIM
from dopafed_common.data.decoding.pixels import DICOM_MARK as DICOM_MARK
from dopafed_common.data.decoding.pixels import GZIP as GZIP
from dopafed_common.data.decoding.pixels import NRRD as NRRD
from dopafed_common.data.decoding.pixels import CtWindow as CtWindow
from dopafed_common.data.decoding.pixels import DecodedImage as Picture  # noqa
from dopafed_common.data.decoding.pixels import bands as bands
from dopafed_common.data.decoding.pixels import by_depth as by_depth
from dopafed_common.data.decoding.pixels import by_own_range as by_own_range
from dopafed_common.data.decoding.pixels import claim_image as claim_picture  # noqa
from dopafed_common.data.decoding.pixels import ct_window_of as ct_window_of
from dopafed_common.data.decoding.pixels import is_dicom as is_dicom
from dopafed_common.data.decoding.pixels import is_itk_format as is_itk_format
from dopafed_common.data.decoding.pixels import is_volume_content as is_volume_content
