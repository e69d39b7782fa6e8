# SHIM
from dopafed_common.data.masks.structures import Match as Match
from dopafed_common.data.masks.structures import Segment as Segment
from dopafed_common.data.masks.structures import matched as matched
from dopafed_common.data.masks.structures import refuse_rivals as refuse_rivals
from dopafed_common.data.masks.structures import whole_file as whole_file
