# SHIM
from dopafed_common.inference.mask_files import NoSeg as NoSeg
from dopafed_common.inference.mask_files import seg_file as seg_file
