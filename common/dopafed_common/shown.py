# SHIM
from dopafed_common.display import Shown as Shown
