# SHIM
from dopafed_common.stages.table import REPEATS as REPEATS
from dopafed_common.stages.table import Recipe as Recipe
from dopafed_common.stages.table import StageKind as StageKind
