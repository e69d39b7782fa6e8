# SHIM
from dopafed_common.data.categories import Columns as Columns
from dopafed_common.data.categories import columns_of as columns_of
from dopafed_common.data.categories import group_names as group_names
from dopafed_common.data.categories import groups_of as groups_of
