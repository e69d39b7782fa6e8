# SHIM
from dopafed_common.study.guarantee import noise_factor as noise_factor  # SHIM
from dopafed_common.study.guarantee import noise_of_mean as noise_of_mean  # SHIM
