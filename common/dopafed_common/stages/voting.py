# SHIM
from dopafed_common.stages.table import VotingStage as VotingStage
from dopafed_common.stages.table import head_variances as head_variances
from dopafed_common.stages.table import vote_bound as vote_bound
