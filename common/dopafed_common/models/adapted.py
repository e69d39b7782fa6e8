# SHIM
from dopafed_common.models.networks import Adapted as Adapted
