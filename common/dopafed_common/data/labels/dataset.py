# SHIM
from dopafed_common.data.labels import FoundRows as FoundRows
