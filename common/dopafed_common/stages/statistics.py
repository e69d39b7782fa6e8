# SHIM
from dopafed_common.stages.table import Part as Part
from dopafed_common.stages.table import StatisticsStage as StatisticsStage
