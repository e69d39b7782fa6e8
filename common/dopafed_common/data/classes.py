# SHIM
from dopafed_common.data.categories import ABSENT as ABSENT
from dopafed_common.data.categories import PRESENT as PRESENT
from dopafed_common.data.categories import UNKNOWN as UNKNOWN
from dopafed_common.data.categories import Target as Target
from dopafed_common.data.categories import classes_of as classes_of
from dopafed_common.data.categories import targets_of as targets_of
from dopafed_common.data.categories import unknown_classes as unknown_classes
