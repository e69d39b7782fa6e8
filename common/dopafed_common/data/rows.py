# SHIM
from dopafed_common.data.records import Cells as Cells
from dopafed_common.data.records import Layout as Layout
from dopafed_common.data.records import Row as Row
