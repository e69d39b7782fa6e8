# SHIM
from dopafed_server.planning.own_images import VotingPool as VotingPool
