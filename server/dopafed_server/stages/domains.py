# SHIM
from dopafed_server.stages.conclusion import give_domains as give_domains
