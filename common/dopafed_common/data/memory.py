# SHIM
from dopafed_common.data.limits import Allowance as Allowance
from dopafed_common.data.limits import MeteredFile as MeteredFile
from dopafed_common.data.limits import within_budget as within_budget
