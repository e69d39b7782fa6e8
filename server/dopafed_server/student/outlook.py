# SHIM
from dopafed_server.student.settings import Outlook as Outlook
from dopafed_server.student.settings import outlook as outlook
