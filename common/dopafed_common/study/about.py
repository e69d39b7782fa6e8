# SHIM
from dopafed_common.study.plan import SUBJECTS as SUBJECTS
from dopafed_common.study.plan import UNSTATED as UNSTATED
from dopafed_common.study.plan import About as About
from dopafed_common.study.plan import Subject as Subject
