# SHIM
from dopafed_common.identity.certificates import Address as Address  # SHIM
from dopafed_common.identity.certificates import ip_of as ip_of  # SHIM
from dopafed_common.identity.certificates import is_loopback as is_loopback  # SHIM
from dopafed_common.identity.certificates import split_address as split_address  # SHIM
