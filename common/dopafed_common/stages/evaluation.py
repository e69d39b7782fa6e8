# SHIM
from dopafed_common.stages.table import EvaluationStage as EvaluationStage
from dopafed_common.stages.table import joined as joined
from dopafed_common.stages.table import parted as parted
