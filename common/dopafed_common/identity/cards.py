# SHIM
from dopafed_common.identity.keys import MAX_CARDS as MAX_CARDS
from dopafed_common.identity.keys import Card as Card
from dopafed_common.identity.keys import NodeNote as NodeNote
