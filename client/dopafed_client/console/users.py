# SHIM
from dopafed_client.console.sessions import Passwords as Passwords
from dopafed_client.console.sessions import Users as Users
