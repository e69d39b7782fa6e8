# SHIM
from dopafed_common.data.records import Exam as Exam
from dopafed_common.data.records import Mask as Mask
from dopafed_common.data.records import Source as Source
from dopafed_common.data.records import files_of as files_of
from dopafed_common.data.records import joint_hash as joint_hash
from dopafed_common.data.records import masks_of as masks_of
from dopafed_common.data.records import place_of as place_of
