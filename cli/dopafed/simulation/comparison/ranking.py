# SHIM
from dopafed.simulation.comparison.runs import Candidate as Candidate
from dopafed.simulation.comparison.runs import candidate as candidate
from dopafed.simulation.comparison.runs import rank_backbones as rank_backbones
from dopafed.simulation.comparison.runs import seconds_for_an_image as seconds_for_a_picture  # noqa
