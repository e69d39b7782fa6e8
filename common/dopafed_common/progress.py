# SHIM
from dopafed_common.display import CHECKING as CHECKING
from dopafed_common.display import EMBEDDING as EMBEDDING
from dopafed_common.display import OWN_MODELS as OWN_MODELS
from dopafed_common.display import PUBLIC as PUBLIC
from dopafed_common.display import READING as READING
from dopafed_common.display import READING_HELD_OUT as READING_HELD_OUT
from dopafed_common.display import ROUNDS as ROUNDS
from dopafed_common.display import STUDENT as STUDENT
from dopafed_common.display import TEACHERS as TEACHERS
from dopafed_common.display import WAITING as WAITING
from dopafed_common.display import Progress as Progress
from dopafed_common.display import silent as silent
