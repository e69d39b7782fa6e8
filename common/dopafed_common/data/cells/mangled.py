# SHIM
from dopafed_common.data.meanings import how_mangled as how_mangled
from dopafed_common.data.meanings import is_error_value as is_error_value
from dopafed_common.data.meanings import is_mangled as is_mangled
