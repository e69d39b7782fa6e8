# SHIM
from dopafed.commands.options import AcceptIds as AcceptIds
from dopafed.commands.options import OtherNumbering as OtherNumbering
