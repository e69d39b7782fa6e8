# SHIM
from dopafed.simulation.comparison.outputs import ranking_table as ranking_table
from dopafed.simulation.comparison.outputs import write_ranking as write_ranking
