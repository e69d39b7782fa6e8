# SHIM
from dopafed_common.data.instances import FRAMES_OF_A_LOOP as FRAMES_OF_A_LOOP
from dopafed_common.data.instances import Files as Files
from dopafed_common.data.instances import InstanceSource as Piece  # noqa: F401
from dopafed_common.data.instances import VolumeSource as VolumePiece  # noqa: F401
from dopafed_common.data.instances import as_strip as as_strip
