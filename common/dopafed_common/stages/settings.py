# SHIM
from dopafed_common.stages.design import MIN_POOL as MIN_POOL
from dopafed_common.stages.design import DistillationPlan as DistillationPlan
from dopafed_common.stages.design import Epochs as Epochs
from dopafed_common.stages.design import EvaluationPlan as EvaluationPlan
from dopafed_common.stages.design import HeldOut as HeldOut
from dopafed_common.stages.design import Labels as Labels
from dopafed_common.stages.design import LearningRate as LearningRate
from dopafed_common.stages.design import ModelWeight as ModelWeight
from dopafed_common.stages.design import Momentum as Momentum
from dopafed_common.stages.design import PoolSize as PoolSize
from dopafed_common.stages.design import Seed as Seed
from dopafed_common.stages.design import StageSettings as StageSettings
from dopafed_common.stages.design import SurveyPlan as SurveyPlan
from dopafed_common.stages.design import TeacherCount as TeacherCount
from dopafed_common.stages.design import Threshold as Threshold
from dopafed_common.stages.design import TrainingPlan as TrainingPlan
from dopafed_common.stages.design import Views as Views
