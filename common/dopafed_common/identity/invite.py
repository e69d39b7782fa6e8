# SHIM
from dopafed_common.identity.certificates import Invite as Invite
