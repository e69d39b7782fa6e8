# SHIM
from dopafed.commands.node.officer import ledger as ledger
from dopafed.commands.node.officer import verify as verify
