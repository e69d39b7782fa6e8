# SHIM
from dopafed_common.privacy.rules import TAIL_SHARE as TAIL_SHARE
from dopafed_common.privacy.rules import covering_mu as covering_mu
