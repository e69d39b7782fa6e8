# SHIM
from dopafed_common.data.limits import open_member as open_member
