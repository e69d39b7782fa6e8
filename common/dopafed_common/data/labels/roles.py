# SHIM
from dopafed_common.data.labels.columns import Columns as Columns
from dopafed_common.data.labels.columns import Roles as Roles
from dopafed_common.data.labels.columns import roles_of as roles_of
