# SHIM
from dopafed_common.privacy.noise import Stream as Stream
from dopafed_common.privacy.noise import fresh_stream as fresh_stream
from dopafed_common.privacy.noise import poisson_sample as poisson_sample
