# SHIM
from dopafed_common.formats.documents import BLANK as BLANK  # SHIM
from dopafed_common.formats.documents import RESTORE_MODEL as RESTORE_MODEL  # SHIM
from dopafed_common.formats.documents import require_undamaged as require_undamaged  # SHIM
from dopafed_common.formats.documents import with_checksum as with_checksum  # SHIM
