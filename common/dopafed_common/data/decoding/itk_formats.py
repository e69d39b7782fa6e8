# SHIM
from dopafed_common.data.decoding.nifti import segment_names as segment_names
