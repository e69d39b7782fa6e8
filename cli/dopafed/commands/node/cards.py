# SHIM
from dopafed.commands.node.officer import card as card
from dopafed.commands.node.officer import distrust as distrust
from dopafed.commands.node.officer import trust as trust
