# SHIM
from dopafed_common.inputs.fixed_features import HISTOGRAM_BINS as HISTOGRAM_BINS
from dopafed_common.inputs.fixed_features import is_blank as is_blank
from dopafed_common.inputs.fixed_features import unit as unit
from dopafed_common.inputs.kinds import descriptor as descriptor
