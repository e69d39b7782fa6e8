# SHIM
from dopafed_common.models.networks import CHANNELS as CHANNELS
from dopafed_common.models.networks import SqueezeFeatures as SqueezeFeatures
