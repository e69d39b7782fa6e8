# SHIM
from dopafed_common.data.examples import Series as Series
