# SHIM
from dopafed_client.boundary.ledger import Mark as Mark
from dopafed_client.boundary.ledger import MarkFile as MarkFile
