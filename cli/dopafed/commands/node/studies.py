# SHIM
from dopafed.commands.node.officer import Digest as Digest
from dopafed.commands.node.officer import approve as approve
from dopafed.commands.node.officer import decline as decline
from dopafed.commands.node.officer import policy as policy
from dopafed.commands.node.officer import review as review
from dopafed.commands.node.officer import withdraw as withdraw
