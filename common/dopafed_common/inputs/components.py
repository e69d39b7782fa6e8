# SHIM
from dopafed_common.inputs.fixed_features import Components as Components
from dopafed_common.inputs.fixed_features import fixed_features as fixed_features
from dopafed_common.inputs.fixed_features import principal_axes as principal_axes
