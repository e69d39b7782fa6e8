# SHIM
from dopafed_common.reports.result import NoisyVotes as NoisyVotes
