# SHIM
from dopafed_common.study.plan import ModelPlan as ModelPlan
from dopafed_common.study.plan import Tuning as Tuning
