# SHIM
from dopafed_client.boundary.ledger import BegunRound as BegunRound
