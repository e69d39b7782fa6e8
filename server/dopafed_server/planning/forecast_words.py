# SHIM
from dopafed_server.planning.forecast import in_words as in_words
