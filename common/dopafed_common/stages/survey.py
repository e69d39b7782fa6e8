# SHIM
from dopafed_common.stages.table import SurveyStage as SurveyStage
