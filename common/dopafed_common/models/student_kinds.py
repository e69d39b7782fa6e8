# SHIM
from dopafed_common.models.families import ON_PIXELS as ON_PIXELS
from dopafed_common.models.families import ON_TOKENS as ON_TOKENS
from dopafed_common.models.families import STUDENTS as STUDENTS
from dopafed_common.models.families import StudentKind as StudentKind
