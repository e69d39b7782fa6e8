# SHIM
from dopafed.commands.node.operating import add as add
from dopafed.commands.node.operating import move as move
from dopafed.commands.node.operating import update as update
