# SHIM
from dopafed.simulation.audit.attack import by_gaussian_fit as by_gaussian_fit
from dopafed.simulation.audit.attack import by_guesses as by_guesses
from dopafed.simulation.audit.attack import from_guesses as from_guesses
