# SHIM
from dopafed_server.rounds.journal import COPIES as COPIES
from dopafed_server.rounds.journal import Notes as Notes
from dopafed_server.rounds.journal import Saved as Saved
from dopafed_server.rounds.journal import State as State
from dopafed_server.rounds.journal import history_in as history_in
from dopafed_server.rounds.journal import read_copies as read_copies
from dopafed_server.rounds.journal import write_copy as write_copy
