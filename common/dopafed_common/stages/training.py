# SHIM
from dopafed_common.stages.table import TrainingStage as TrainingStage
